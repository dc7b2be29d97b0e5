//! Watching a set of named things: its frames, and what one watcher has to be sent of them.
//!
//! A resume token holds no position, which would mean nothing to another replica. It holds digests
//! of what the watcher has: one of the names, and one of the contents of each of a few buckets. If
//! the names are the same, the buckets that differ are sent again. If not, a fresh snapshot is.

use std::{collections::BTreeMap, sync::Arc};

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use lockstep_proto::{EncodedChanges, v1};
use prost::bytes::Bytes;

use crate::convert::{At, FieldError};

const BUCKETS: usize = 32;
/// So many things go in one message, which keeps it well under gRPC's usual 4 MiB.
const BATCH: usize = 250;

struct Entry<T> {
    name: Arc<str>,
    /// What filters test.
    item: T,
    /// What watchers are sent.
    encoded: Bytes,
    name_digest: u64,
    digest: u64,
}

/// What a name stood for in one frame, and in a later one.
type Change<T> = (Option<Arc<Entry<T>>>, Option<Arc<Entry<T>>>);

/// All things at one moment.
pub(super) struct Frame<T> {
    serial: u64,
    entries: BTreeMap<Arc<str>, Arc<Entry<T>>>,
    /// Since the frame before.
    changes: Vec<Change<T>>,
}

fn short_digest(bytes: &[u8]) -> u64 {
    digest(&SHA256, bytes).as_ref().first_chunk().map_or(0, |first| u64::from_be_bytes(*first))
}

impl<T: PartialEq> Frame<T> {
    /// The frame of `items`, each with its name and its message, unless they are those of `last`.
    pub fn after(
        last: Option<&Self>,
        items: impl Iterator<Item = (String, T, Vec<u8>)>,
    ) -> Option<Self> {
        let entry = |(name, item, encoded): (String, T, Vec<u8>)| {
            let known = last.and_then(|last| last.entries.get(name.as_str()));
            let same = known.filter(|known| known.encoded == encoded && known.item == item);
            let entry = same.cloned().unwrap_or_else(|| {
                let (digest, name_digest) = (short_digest(&encoded), short_digest(name.as_bytes()));
                let (name, encoded) = (name.into(), encoded.into());
                Arc::new(Entry { name, item, encoded, name_digest, digest })
            });
            (entry.name.clone(), entry)
        };
        let mut frame = Self { serial: 0, entries: items.map(entry).collect(), changes: vec![] };
        let Some(last) = last else { return Some(frame) };
        (frame.serial, frame.changes) = (last.serial + 1, frame.changes_since(last));
        (!frame.changes.is_empty()).then_some(frame)
    }
}

impl<T> Frame<T> {
    fn changes_since(&self, earlier: &Self) -> Vec<Change<T>> {
        let changed =
            self.entries.values().filter_map(|new| match earlier.entries.get(&new.name) {
                Some(old) if Arc::ptr_eq(old, new) => None,
                old => Some((old.cloned(), Some(new.clone()))),
            });
        let gone = earlier.entries.values().filter(|old| !self.entries.contains_key(&old.name));
        changed.chain(gone.map(|old| (Some(old.clone()), None))).collect()
    }
}

/// The digests of what a watcher has.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Holdings {
    names: u64,
    buckets: [u64; BUCKETS],
}

impl Holdings {
    /// What a resume token stands for, if there is one.
    pub fn from_token(token: &str) -> Result<Option<Self>, FieldError> {
        let read = || {
            let bytes = URL_SAFE_NO_PAD.decode(token).ok()?;
            let (words, []) = bytes.as_chunks() else { return None };
            let words: Vec<_> = words.iter().copied().map(u64::from_be_bytes).collect();
            let (&names, buckets) = words.split_first()?;
            Some(Self { names, buckets: buckets.try_into().ok()? })
        };
        (!token.is_empty()).then(|| read().ok_or_else(foreign_token)).transpose()
    }

    fn token(&self) -> String {
        let words = [self.names].into_iter().chain(self.buckets);
        URL_SAFE_NO_PAD.encode(words.flat_map(u64::to_be_bytes).collect::<Vec<_>>())
    }

    /// Adds an entry, or takes away one that it has.
    fn toggle<T>(&mut self, entry: &Entry<T>) {
        self.names ^= entry.name_digest;
        self.buckets[entry.bucket()] ^= entry.digest;
    }
}

impl<T> Entry<T> {
    fn bucket(&self) -> usize {
        (self.name_digest % BUCKETS as u64) as usize
    }
}

pub(super) fn foreign_token() -> FieldError {
    At::root("resumeToken").error("it is not from this kind of watch; start again without it")
}

/// One watcher's place.
pub(super) struct Cursor<T, P> {
    frame: Arc<Frame<T>>,
    holdings: Holdings,
    passes: P,
}

impl<T, P: Fn(&T) -> bool> Cursor<T, P> {
    /// Starts at `frame`, with the messages that bring a watcher there from what it `had`.
    pub fn start(
        frame: Arc<Frame<T>>,
        had: Option<Holdings>,
        passes: P,
    ) -> (Self, impl Iterator<Item = EncodedChanges> + use<T, P>) {
        let mut due: Vec<_> = frame.entries.values().filter(|e| passes(&e.item)).cloned().collect();
        let mut holdings = Holdings::default();
        due.iter().for_each(|entry| holdings.toggle(entry));
        let had = had.filter(|had| had.names == holdings.names);
        if let Some(had) = &had {
            due.retain(|entry| had.buckets[entry.bucket()] != holdings.buckets[entry.bucket()]);
        }
        let first = v1::WatchMark { reset: had.is_none(), ..Default::default() };
        let messages = batches(first, due, vec![], holdings.token());
        (Self { frame, holdings, passes }, messages)
    }

    /// Moves on to a later frame, with the messages that tell of it.
    pub fn advance(
        &mut self,
        frame: Arc<Frame<T>>,
    ) -> impl Iterator<Item = EncodedChanges> + use<T, P> {
        // Only a watcher that missed a frame has to compare for itself.
        let own = (frame.serial != self.frame.serial + 1).then(|| frame.changes_since(&self.frame));
        let (mut due, mut removed) = (Vec::new(), Vec::new());
        for (old, new) in own.as_ref().unwrap_or(&frame.changes) {
            let [old, new] = [old, new].map(|e| e.as_ref().filter(|e| (self.passes)(&e.item)));
            old.into_iter().chain(new).for_each(|entry| self.holdings.toggle(entry));
            match (old, new) {
                (Some(old), Some(new)) if old.digest == new.digest => {}
                (_, Some(new)) => due.push(new.clone()),
                (Some(old), None) => removed.push(old.name.to_string()),
                (None, None) => {}
            }
        }
        self.frame = frame;
        let first = v1::WatchMark { synced: true, ..Default::default() };
        let has_news = !due.is_empty() || !removed.is_empty();
        has_news.then(|| batches(first, due, removed, self.holdings.token())).into_iter().flatten()
    }
}

/// At least one message. Each is made only when it is asked for, and the last has the token.
fn batches<T>(
    first: v1::WatchMark,
    due: Vec<Arc<Entry<T>>>,
    mut removed: Vec<String>,
    mut token: String,
) -> impl Iterator<Item = EncodedChanges> {
    let count = due.len().div_ceil(BATCH).max(1);
    (0..count).map(move |index| {
        let is_last = index + 1 == count;
        let mark = v1::WatchMark {
            reset: first.reset && index == 0,
            synced: first.synced || is_last,
            resume_token: if is_last { std::mem::take(&mut token) } else { String::new() },
        };
        let batch = due.iter().skip(index * BATCH).take(BATCH);
        let items = batch.map(|entry| entry.encoded.clone()).collect();
        EncodedChanges { mark: Some(mark), items, removed: std::mem::take(&mut removed) }
    })
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    type World = BTreeMap<String, v1::Rollout>;

    fn frame(last: Option<&Frame<v1::Rollout>>, world: &World) -> Option<Arc<Frame<v1::Rollout>>> {
        let items = world.iter().map(|(name, it)| (name.clone(), it.clone(), it.encode_to_vec()));
        Frame::after(last, items).map(Arc::new)
    }

    fn put(world: &mut World, number: u32, done: u32) {
        let name = format!("r{number}");
        world.insert(name.clone(), v1::Rollout { name, done, ..Default::default() });
    }

    /// What a client makes of the messages.
    #[derive(Default)]
    struct Client {
        has: World,
        token: String,
        resets: u32,
        received: usize,
    }

    impl Client {
        fn take(&mut self, messages: impl Iterator<Item = EncodedChanges>) {
            for message in messages {
                let v1::WatchRolloutsResponse { mark, rollouts: items, removed } =
                    Message::decode(&*message.encode_to_vec()).unwrap();
                let mark = mark.unwrap();
                if mark.reset {
                    (self.has, self.resets) = (World::new(), self.resets + 1);
                }
                self.received += items.len();
                self.has.extend(items.into_iter().map(|item| (item.name.clone(), item)));
                removed.iter().for_each(|name| assert!(self.has.remove(name).is_some()));
                self.token = mark.resume_token;
            }
        }

        /// Resumes on a replica that has no history.
        fn resume(&mut self, world: &World) {
            let had = Holdings::from_token(&self.token).unwrap();
            self.take(Cursor::start(frame(None, world).unwrap(), had, |_| true).1);
            assert_eq!(self.has, *world);
        }
    }

    #[test]
    fn a_replica_with_no_history_sends_again_only_the_buckets_that_differ() {
        let (mut world, mut client) = (World::new(), Client::default());
        (0..1000).for_each(|number| put(&mut world, number, 0));
        client.resume(&world);
        client.resume(&world);
        assert_eq!((client.resets, client.received), (1, 1000));
        put(&mut world, 7, 1);
        client.resume(&world);
        assert_eq!(client.resets, 1);
        assert!((1001..1100).contains(&client.received), "{}", client.received);
        world.remove("r7");
        client.resume(&world);
        assert_eq!(client.resets, 2);
    }

    #[test]
    fn a_filtered_watcher_stays_exact_whether_or_not_it_misses_frames() {
        let passes = |rollout: &v1::Rollout| rollout.done % 3 != 1;
        let (mut world, mut client) = (World::new(), Client::default());
        let mut last = frame(None, &world).unwrap();
        let (mut cursor, snapshot) = Cursor::start(last.clone(), None, passes);
        client.take(snapshot);
        for step in 0..500 {
            put(&mut world, step * 7 % 13, step % 5);
            world.remove(&format!("r{}", step * 11 % 29));
            last = frame(Some(&last), &world).unwrap_or(last);
            if step % 7 < 4 {
                client.take(cursor.advance(last.clone()));
                let mut expected = world.clone();
                expected.retain(|_, rollout| passes(rollout));
                assert_eq!(client.has, expected);
                let received = client.received;
                client.resume(&expected);
                assert_eq!((client.resets, client.received), (1, received));
            }
        }
    }
}
