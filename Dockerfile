FROM rust:1.96-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release --package millrace

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner 65532 --group 65532 /job
COPY --from=build /src/target/release/millrace /usr/local/bin/millrace
USER 65532:65532
ENV MILLRACE_CACHE_DIR=/tmp/cache
WORKDIR /job
ENTRYPOINT ["millrace"]
