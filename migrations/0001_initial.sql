-- docs/architecture.md says what Postgres holds, and why.

CREATE TABLE clusters (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- Of the kube-system namespace: a context's name can come to mean another cluster.
    uid text NOT NULL UNIQUE,
    name text NOT NULL,
    -- Names this history of the cluster, in its webhooks and its copy too. `recover` starts another.
    lineage uuid NOT NULL DEFAULT gen_random_uuid(),
    recovered_from uuid,
    -- The replica that leads, by the application_name of its connections.
    leader text,
    -- Rises when a replica takes the lead. Each commit of a leader checks it.
    epoch bigint NOT NULL DEFAULT 0,
    -- Counts those commits, but for the empty ones.
    decisions bigint NOT NULL DEFAULT 0,
    -- Rises with each change to plans, revisions or budgets, so that nothing is committed that
    -- was worked out from earlier ones.
    config_serial bigint NOT NULL DEFAULT 0,
    -- That of the last such change that may have touched `follows`.
    follows_serial bigint NOT NULL DEFAULT 0,
    -- Who stopped all grants and advances, when and why.
    frozen jsonb,
    -- The leader's last sign of life. Leases are extended by the time for which there was none.
    alive_at timestamptz NOT NULL DEFAULT now(),
    -- The key of the startup taint that nodes may bear. When the plans drop it, it stays here until
    -- the reconciler has lifted it.
    startup_taint text
);

CREATE FUNCTION position_of(c clusters) RETURNS json LANGUAGE sql STABLE
RETURN json_build_object('lineage', c.lineage, 'recoveredFrom', c.recovered_from,
    'serial', c.config_serial, 'decisions', c.decisions);

-- What the leader tells the other replicas. It can be worked out again, so a crash may empty it.
CREATE UNLOGGED TABLE bulletins (
    cluster integer PRIMARY KEY,
    -- When a follower last asked for one.
    asked timestamptz NOT NULL,
    -- It was decided from all that was committed before then.
    covers timestamptz,
    edition uuid,
    body text
);

CREATE TABLE revisions (
    cluster integer NOT NULL REFERENCES clusters,
    daemon_set text NOT NULL,
    id text NOT NULL,
    template json NOT NULL,
    aliases jsonb NOT NULL,
    serial integer NOT NULL,
    created_at timestamptz NOT NULL,
    PRIMARY KEY (cluster, daemon_set, id)
);

-- Revisions and budgets as they were applied. A revision's name is NAMESPACE/DAEMONSET/NAME.
CREATE TABLE documents (
    cluster integer NOT NULL REFERENCES clusters,
    kind text NOT NULL,
    name text NOT NULL,
    spec json NOT NULL,
    PRIMARY KEY (cluster, kind, name)
);

-- Plans and node upgrades, which share their names and the tables of their rollouts.
CREATE TABLE plans (
    cluster integer NOT NULL REFERENCES clusters,
    name text NOT NULL,
    kind text NOT NULL,
    paused_by text,
    PRIMARY KEY (cluster, name)
);

-- The last version of each name that was deleted. The next goes on from it, since approvals name one.
CREATE TABLE deleted_plans (
    cluster integer NOT NULL REFERENCES clusters,
    name text NOT NULL,
    number integer NOT NULL,
    finished boolean NOT NULL,
    PRIMARY KEY (cluster, name)
);

CREATE TABLE plan_versions (
    cluster integer NOT NULL,
    plan text NOT NULL,
    number integer NOT NULL,
    spec json NOT NULL,
    -- What the spec's references meant when the version was made.
    meaning jsonb NOT NULL,
    cause text NOT NULL,
    -- What people have said of its rollout. Only the API writes it.
    orders jsonb NOT NULL DEFAULT '{}',
    -- How far that has come. Only the reconciler writes it.
    course jsonb,
    created_at timestamptz NOT NULL DEFAULT now(),
    finished_at timestamptz,
    PRIMARY KEY (cluster, plan, number),
    FOREIGN KEY (cluster, plan) REFERENCES plans ON DELETE CASCADE
);

-- The key keeps a DaemonSet in at most one plan. With no plan, it has yet to be given back.
CREATE TABLE daemon_sets (
    cluster integer NOT NULL REFERENCES clusters,
    name text NOT NULL,
    plan text,
    joined integer NOT NULL,
    PRIMARY KEY (cluster, name),
    FOREIGN KEY (cluster, plan) REFERENCES plans
);

CREATE TABLE hotfixes (
    cluster integer NOT NULL,
    name text NOT NULL,
    daemon_set text NOT NULL,
    spec json NOT NULL,
    revision text NOT NULL,
    applied_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (cluster, name),
    FOREIGN KEY (cluster, daemon_set) REFERENCES daemon_sets
);

CREATE TABLE follows (
    cluster integer NOT NULL,
    plan text NOT NULL,
    node text NOT NULL,
    version integer NOT NULL,
    -- The position of the phase in which that version changed the node, if it did.
    phase integer,
    -- In a node upgrade: the node was seen healthy at the target.
    done boolean NOT NULL DEFAULT false,
    -- From DaemonSet to the revision that the node ran when that joined the plan.
    pins jsonb NOT NULL DEFAULT '{}',
    PRIMARY KEY (cluster, plan, node),
    FOREIGN KEY (cluster, plan) REFERENCES plans ON DELETE CASCADE
);

CREATE TABLE slots (
    cluster integer NOT NULL,
    plan text NOT NULL,
    node text NOT NULL,
    slot jsonb NOT NULL,
    PRIMARY KEY (cluster, plan, node),
    FOREIGN KEY (cluster, plan) REFERENCES plans ON DELETE CASCADE
);

CREATE TABLE claims (
    id uuid PRIMARY KEY,
    cluster integer NOT NULL REFERENCES clusters,
    serial bigint GENERATED ALWAYS AS IDENTITY,
    node text NOT NULL,
    holder text NOT NULL,
    owner text NOT NULL,
    upgrade text,
    priority integer NOT NULL,
    target json NOT NULL,
    ttl_ms bigint NOT NULL,
    drain boolean NOT NULL,
    queue boolean NOT NULL,
    -- The request_id that made it, which is remembered for as long as the claim is kept.
    request text,
    created_at timestamptz NOT NULL DEFAULT now(),
    -- The holder's part. `intent` counts its changes.
    expires_at timestamptz NOT NULL,
    release jsonb,
    replacement text,
    intent bigint NOT NULL DEFAULT 0,
    -- The reconciler's part.
    progress jsonb NOT NULL,
    granted_node text,
    ended_at timestamptz,
    -- One holder. Deferrable, so that one statement can hand a node from claim to claim.
    UNIQUE (cluster, granted_node) DEFERRABLE
);
CREATE INDEX claims_in_order ON claims (cluster, serial);
CREATE INDEX open_claims ON claims (cluster, serial) WHERE ended_at IS NULL;
CREATE INDEX claims_by_node ON claims (cluster, node, serial);
CREATE INDEX claims_by_request ON claims (cluster, request) WHERE request IS NOT NULL;
CREATE INDEX ended_claims ON claims (cluster, ended_at) WHERE ended_at IS NOT NULL;

CREATE TABLE events (
    cluster integer NOT NULL,
    id bigint GENERATED ALWAYS AS IDENTITY,
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    actor text NOT NULL,
    action text NOT NULL,
    subject text NOT NULL,
    node text,
    message text NOT NULL,
    PRIMARY KEY (cluster, id)
);
-- So that a filtered page of the audit log reads little more than the rows that it returns.
CREATE INDEX events_by_subject ON events (cluster, subject, id);
CREATE INDEX events_by_node ON events (cluster, node, id) WHERE node IS NOT NULL;
CREATE INDEX events_by_actor ON events (cluster, actor, id);
CREATE INDEX events_by_action ON events (cluster, action, id);
CREATE INDEX events_by_time ON events (cluster, at, id);

-- The mutations that carried a request_id, with what was answered.
CREATE TABLE requests (
    cluster integer NOT NULL,
    id text NOT NULL,
    digest text NOT NULL,
    response bytea NOT NULL,
    at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (cluster, id)
);
CREATE INDEX requests_by_age ON requests (cluster, at);

-- The audit events that people are told of, each written in the transaction of its change. It is
-- written whether or not its writer has anywhere to send it: another replica may.
CREATE TABLE outbox (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    cluster integer NOT NULL REFERENCES clusters,
    serial bigint GENERATED ALWAYS AS IDENTITY,
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    actor text NOT NULL,
    action text NOT NULL,
    plan text NOT NULL,
    message text NOT NULL,
    -- The destinations that have taken it, or for which it was given up.
    done text[] NOT NULL DEFAULT '{}'
);
CREATE INDEX outbox_in_order ON outbox (cluster, serial);

-- Where notifications go. URLs and secrets are not stored.
CREATE TABLE destinations (
    cluster integer NOT NULL REFERENCES clusters,
    name text NOT NULL,
    -- It is told of nothing from before.
    since timestamptz NOT NULL,
    -- Until then a replica is sending, or the last try failed. So one is sent at a time, in order.
    busy_until timestamptz NOT NULL DEFAULT now(),
    -- Rises with each try, so that a replica which wakes late disturbs no other.
    turn bigint NOT NULL DEFAULT 0,
    failures integer NOT NULL DEFAULT 0,
    PRIMARY KEY (cluster, name)
);

-- Named tokens, for every cluster. One that has ended stays, since the audit log names it.
CREATE TABLE tokens (
    serial bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- SHA-256 of the secret, which is too random to need a salt or a slow hash.
    digest text NOT NULL UNIQUE,
    -- Only one live token has it. No index can say so, since being live depends on the time.
    name text NOT NULL,
    role text NOT NULL,
    -- The one cluster that it holds for, by the name that `serve` gives it. NULL is all of them.
    cluster text,
    creator text NOT NULL,
    created_at timestamptz NOT NULL,
    expires_at timestamptz,
    revoked_at timestamptz
);
CREATE INDEX tokens_by_name ON tokens (name);

-- Browsers that are signed in to the dashboard, and the links that sign one in.
CREATE TABLE sessions (
    -- SHA-256 of the cookie's value, or of the link's code.
    digest text PRIMARY KEY,
    is_link boolean NOT NULL,
    name text NOT NULL,
    -- The token or the person that it stands for. Each use works the role out from that.
    basis jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    expires_at timestamptz NOT NULL
);

-- Replicas keep tokens and sessions in memory, and poll this to learn of a change. It is no
-- counter, which a restore from a backup could bring to the same value twice.
CREATE TABLE credentials_mark (mark uuid NOT NULL);
INSERT INTO credentials_mark VALUES (gen_random_uuid());

CREATE FUNCTION mark_credentials() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE credentials_mark SET mark = gen_random_uuid();
    RETURN NULL;
END $$;

CREATE TRIGGER mark AFTER INSERT OR UPDATE OR DELETE ON tokens
    FOR EACH ROW EXECUTE FUNCTION mark_credentials();
CREATE TRIGGER mark AFTER INSERT OR UPDATE OR DELETE ON sessions
    FOR EACH ROW EXECUTE FUNCTION mark_credentials();
