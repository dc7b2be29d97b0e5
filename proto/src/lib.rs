//! Lockstep's gRPC API: its messages, its servers' traits, a [`Client`], and a [`Lease`] that keeps
//! a claim alive.

mod client;
pub mod json;
mod lease;
mod options;
mod pace;

pub use client::{Client, ConnectError, MAX_RESPONSE_BYTES, Transport};
pub use lease::{Ending, Lease};
pub use options::{Options, is_confidential};
pub use pace::{paced, retry_after};

/// The generated `lockstep.v1` package.
#[allow(missing_docs, clippy::large_enum_variant)]
pub mod v1 {
    tonic::include_proto!("lockstep.v1");
}

/// What a server sends for a watch of nodes, claims, rollouts or events. On the wire it is that
/// watch's own response, but each thing is encoded once, however many are watching.
#[derive(Clone, PartialEq, prost::Message)]
pub struct EncodedChanges {
    /// Where the watch stands.
    #[prost(message, optional, tag = "1")]
    pub mark: Option<v1::WatchMark>,
    /// What is new or changed.
    #[prost(bytes = "bytes", repeated, tag = "2")]
    pub items: Vec<prost::bytes::Bytes>,
    /// The names of what is gone.
    #[prost(string, repeated, tag = "3")]
    pub removed: Vec<String>,
}

/// The encoded `FileDescriptorSet` of the API, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The largest request that the service accepts, in bytes.
pub const MAX_REQUEST_BYTES: usize = 4 << 20;
