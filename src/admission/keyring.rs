//! The webhooks' certificate, and the secret paths by which each cluster reaches its own.
//!
//! Each cluster has an authority, which the replicas share through a Secret. A replica's
//! certificate is signed by a key of its own, which every one of those authorities vouches for. So
//! one listener serves all clusters, and none of them holds a key that another would trust.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use axum_server::tls_rustls::RustlsConfig;
use jiff::{SignedDuration, Timestamp};
use parking_lot::RwLock;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use tokio::time::{sleep, timeout};

use crate::{
    cluster::{Authority, Endpoint},
    digest,
    site::Site,
};

/// A certificate is valid for this long before and after it is issued, whatever the clocks say.
const VALIDITY: SignedDuration = SignedDuration::from_hours(30 * 24);
const RENEWAL: Duration = Duration::from_secs(24 * 3600);
/// How long every replica gets to learn of a new authority, and every API server to leave the old.
const OVERLAP: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_secs(1);

/// The authorities that this replica serves under.
pub struct Keyring {
    /// The settings of the listener, which follow each change.
    pub tls: RustlsConfig,
    url: String,
    host: String,
    by_path: RwLock<BTreeMap<String, (Authority, Arc<Site>)>>,
    issuing: tokio::sync::Mutex<()>,
}

impl Keyring {
    /// A keyring for the webhooks at `url`, on `host`, that nobody trusts yet.
    pub async fn new(url: &str, host: &str) -> Result<Arc<Self>> {
        let (chain, key) = issue(host, &[], Timestamp::now())?;
        Ok(Arc::new(Self {
            tls: RustlsConfig::from_der(chain, key).await?,
            url: url.into(),
            host: host.into(),
            by_path: RwLock::default(),
            issuing: tokio::sync::Mutex::default(),
        }))
    }

    pub(super) fn find(&self, path: &str) -> Option<(Authority, Arc<Site>)> {
        self.by_path.read().get(&digest::sha256(path)).cloned()
    }

    /// Issues a new certificate every day.
    pub async fn renew(&self) -> Result<!> {
        loop {
            sleep(RENEWAL).await;
            self.reissue().await?;
        }
    }

    async fn reissue(&self) -> Result<()> {
        let _turn = self.issuing.lock().await;
        let all: Vec<_> = self.by_path.read().values().map(|(known, _)| known.clone()).collect();
        let (chain, key) = issue(&self.host, &all, Timestamp::now())?;
        Ok(self.tls.reload_from_der(chain, key).await?)
    }

    /// Serves under the authority of the site's cluster, whenever that is made or replaced.
    pub async fn follow(&self, site: &Arc<Site>) -> ! {
        let mut logged = None;
        loop {
            match self.adopt(site).await {
                Ok(authority) => {
                    let changed = site.cluster.authority_changed(&authority);
                    let retire = async {
                        self.retire_all_but(&authority, site).await;
                        std::future::pending().await
                    };
                    if tokio::select! { changed = changed => changed, never = retire => never }
                        .is_ok()
                    {
                        continue;
                    }
                }
                Err(error) => {
                    let error = Some(format!("{error:#}"));
                    if logged != error {
                        tracing::warn!(error, "can't keep the webhook's certificate authority");
                        logged = error;
                    }
                }
            }
            sleep(PAUSE).await;
        }
    }

    async fn adopt(&self, site: &Arc<Site>) -> Result<Authority> {
        let authority = timeout(PATIENCE, site.cluster.authority(new_authority()?)).await??;
        // One that can't sign must not keep the other clusters from their certificate.
        issue(&self.host, std::slice::from_ref(&authority), Timestamp::now())?;
        let endpoint = Endpoint { url: self.url.clone(), authority: authority.clone() };
        let known = site.endpoint.borrow().clone();
        if known.as_ref() != Some(&endpoint) {
            // By digest, so that the time of a look-up tells a guesser nothing.
            let entry = (authority.clone(), site.clone());
            self.by_path.write().insert(digest::sha256(&authority.path), entry);
            self.reissue().await?;
            if known.is_some() {
                sleep(OVERLAP).await;
            }
            site.endpoint.send_replace(Some(endpoint));
            site.wake_waiters();
        }
        Ok(authority)
    }

    /// Forgets the site's earlier authorities, once its webhooks are registered under `present`.
    async fn retire_all_but(&self, present: &Authority, site: &Arc<Site>) {
        let is_old =
            |(known, of): &(Authority, Arc<Site>)| Arc::ptr_eq(of, site) && known != present;
        if self.by_path.read().values().any(is_old) {
            while !site.cluster.trusts(&present.certificate).await.unwrap_or_default() {
                sleep(PAUSE).await;
            }
            sleep(OVERLAP).await;
            self.by_path.write().retain(|_, entry| !is_old(entry));
        }
    }
}

fn signer(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

fn root(path: &str) -> CertificateParams {
    signer(&format!("Lockstep webhook authority {}", &digest::sha256(path)[..12]))
}

/// An authority that never expires.
fn new_authority() -> Result<Authority> {
    let (key, path) = (KeyPair::generate()?, digest::secret());
    Ok(Authority {
        certificate: root(&path).self_signed(&key)?.pem(),
        key: key.serialize_pem(),
        path,
    })
}

/// A chain for `host` that leads to each of `authorities`, and its key.
fn issue(host: &str, authorities: &[Authority], now: Timestamp) -> Result<(Vec<Vec<u8>>, Vec<u8>)> {
    let (own, own_key) = (signer("Lockstep replica"), KeyPair::generate()?);
    let (mut leaf, leaf_key) = (CertificateParams::new([host.to_owned()])?, KeyPair::generate()?);
    leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    leaf.not_before = std::time::SystemTime::from(now - VALIDITY).into();
    leaf.not_after = std::time::SystemTime::from(now + VALIDITY).into();
    let mut chain = vec![leaf.signed_by(&leaf_key, &Issuer::from_params(&own, &own_key))?];
    for authority in authorities {
        let issuer = Issuer::new(root(&authority.path), KeyPair::from_pem(&authority.key)?);
        chain.push(own.signed_by(&own_key, &issuer)?);
    }
    Ok((
        chain.iter().map(|certificate| certificate.der().to_vec()).collect(),
        leaf_key.serialize_der(),
    ))
}

#[cfg(test)]
mod tests {
    use rustls::{
        RootCertStore,
        client::{WebPkiServerVerifier, danger::ServerCertVerifier},
        pki_types::{CertificateDer, UnixTime, pem::PemObject},
    };

    use super::*;

    fn is_trusted(chain: &[Vec<u8>], by: &Authority, at: Timestamp) -> bool {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(by.certificate.as_bytes()).unwrap()).unwrap();
        let provider = rustls::crypto::aws_lc_rs::default_provider().into();
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider);
        let chain: Vec<_> = chain.iter().map(|der| CertificateDer::from(&**der)).collect();
        let at = UnixTime::since_unix_epoch(at.as_duration().unsigned_abs());
        let name = "lockstep.example".try_into().unwrap();
        verifier.build().unwrap().verify_server_cert(&chain[0], &chain[1..], &name, &[], at).is_ok()
    }

    #[test]
    fn each_renewal_is_trusted_by_every_cluster_until_long_after_the_next() {
        let [a, b, stranger] = [(); 3].map(|()| new_authority().unwrap());
        for years in [0, 1, 30] {
            let now = Timestamp::now() + SignedDuration::from_hours(years * 365 * 24);
            let (chain, _) = issue("lockstep.example", &[a.clone(), b.clone()], now).unwrap();
            for at in [now - RENEWAL, now + 7 * RENEWAL] {
                assert!(is_trusted(&chain, &a, at) && is_trusted(&chain, &b, at));
            }
            assert!(!is_trusted(&chain, &stranger, now));
            assert!(!is_trusted(&chain, &a, now + VALIDITY + RENEWAL));
        }
    }
}
