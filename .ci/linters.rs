//! Installs the linters that `.ci/run` needs, and prints their directories as a `PATH`.

use lockstep_sandbox::PackageSet;

/// In three sets, since each needs another Python.
const LINTERS: [PackageSet; 3] = [
    PackageSet {
        name: "linters-4",
        specs: &[
            "buf==1.66.0",
            "lua-language-server==3.17.1",
            "ruff==0.16.9",
            "python=3.12",
            "grpcio-tools==1.78.1",
        ],
    },
    PackageSet {
        name: "check-jsonschema-0.35.0",
        specs: &["check-jsonschema==0.35.0", "python=3.13"],
    },
    PackageSet {
        name: "mypy-2.3.0",
        specs: &["mypy==2.3.0", "python=3.11", "types-protobuf==7.34.1.20260518"],
    },
];

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mut directories = Vec::new();
    for set in LINTERS {
        directories.push(set.install().await?);
    }
    println!("{}", std::env::join_paths(directories)?.display());
    Ok(())
}
