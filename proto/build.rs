//! Compiles the `.proto` files with protox, so that a build needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;
use prost_build::{Service, ServiceGenerator};

const SHARED_WATCHES: [&str; 4] = ["WatchNodes", "WatchClaims", "WatchRollouts", "WatchEvents"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=lockstep");
    let mut files = fs::read_dir("lockstep/v1")?
        .map(|entry| entry.map(|entry| entry.path()))
        .collect::<Result<Vec<_>, _>>()?;
    files.sort();
    let descriptors = protox::compile(files, ["."])?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;

    let mut config = prost_build::Config::new();
    // Ordered maps encode the same way each time, which request digests rely on.
    config.btree_map(["."]).enable_type_names();
    config.service_generator(Box::new(Services {
        clients: tonic_prost_build::configure().build_server(false).service_generator(),
        servers: tonic_prost_build::configure().build_client(false).service_generator(),
    }));
    Ok(config.compile_fds(descriptors)?)
}

/// tonic's clients as they are, and its servers with `EncodedChanges` for some answers.
struct Services {
    clients: Box<dyn ServiceGenerator>,
    servers: Box<dyn ServiceGenerator>,
}

impl ServiceGenerator for Services {
    fn generate(&mut self, mut service: Service, code: &mut String) {
        self.clients.generate(service.clone(), code);
        for method in &mut service.methods {
            if SHARED_WATCHES.contains(&method.proto_name.as_str()) {
                method.output_type = "crate::EncodedChanges".into();
            }
        }
        self.servers.generate(service, code);
    }

    fn finalize(&mut self, code: &mut String) {
        self.clients.finalize(code);
        self.servers.finalize(code);
    }
}
