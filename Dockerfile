FROM rust:1.100-bookworm AS build
WORKDIR /src
COPY . .
# Without the sandbox: the image has no demo and no private PostgreSQL.
RUN cargo build --release --locked --no-default-features

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/release/lockstep /usr/local/bin/
USER 65532:65532
EXPOSE 7400 7443
ENTRYPOINT ["lockstep"]
CMD ["serve"]
