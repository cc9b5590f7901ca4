# From the repository's root: docker build -f deploy/Dockerfile -t hangup .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin hangup

FROM debian:bookworm-slim
COPY --from=build /src/target/release/hangup /usr/local/bin/hangup
COPY LICENSE /usr/share/doc/hangup/LICENSE
ENTRYPOINT ["hangup"]
CMD ["serve"]
