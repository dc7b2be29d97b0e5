//! Messages in protobuf's JSON mapping, which files, `-o json` and stored specs all use.

use std::sync::LazyLock;

use prost::Name;
use prost_reflect::{
    DescriptorPool, DynamicMessage, MessageDescriptor, MethodDescriptor, SerializeOptions,
};
use serde::de::Error as _;
use serde_json::{Error, Value};

static POOL: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(crate::DESCRIPTORS).expect("the build wrote these descriptors")
});

/// The descriptor of a message of this API, or of a well-known type that it uses.
///
/// # Panics
/// If `M` is neither.
pub fn descriptor<M: Name>() -> MessageDescriptor {
    POOL.get_message_by_name(&M::full_name()).expect("a message of this API")
}

/// Every RPC of this API.
pub fn methods() -> impl Iterator<Item = MethodDescriptor> {
    POOL.services().flat_map(|service| service.methods().collect::<Vec<_>>())
}

/// The HTTP path at which gRPC serves an RPC.
pub fn path(rpc: &MethodDescriptor) -> String {
    format!("/{}/{}", rpc.parent_service().full_name(), rpc.name())
}

/// A message as JSON.
pub fn to_json<M: Name>(message: &M) -> Result<Value, Error> {
    let mut dynamic = DynamicMessage::new(descriptor::<M>());
    dynamic.transcode_from(message).map_err(Error::custom)?;
    serialize(&dynamic, &SerializeOptions::new())
}

/// A message as JSON with its zeros and empty lists, for readers that don't know the schema.
pub fn to_json_in_full(message: &DynamicMessage) -> Result<Value, Error> {
    serialize(message, &SerializeOptions::new().skip_default_fields(false))
}

fn serialize(message: &DynamicMessage, options: &SerializeOptions) -> Result<Value, Error> {
    let mut value = message.serialize_with_options(serde_json::value::Serializer, options)?;
    restore_integers(&mut value);
    Ok(value)
}

/// A message from JSON. Unknown fields are errors.
pub fn from_json<M: Name + Default>(value: &Value) -> Result<M, Error> {
    DynamicMessage::deserialize(descriptor::<M>(), value)?.transcode_to().map_err(Error::custom)
}

/// A `Struct` holds only doubles, and Kubernetes refuses `8080.0` as a port.
fn restore_integers(value: &mut Value) {
    const EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    match value {
        Value::Number(number) => {
            if let Some(whole) = number.as_f64().filter(|n| n.fract() == 0.0 && n.abs() < EXACT) {
                *value = Value::from(whole as i64);
            }
        }
        Value::Array(items) => items.iter_mut().for_each(restore_integers),
        Value::Object(fields) => fields.values_mut().for_each(restore_integers),
        _ => {}
    }
}
