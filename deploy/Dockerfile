# From the repository's root: docker build --file deploy/Dockerfile --tag mongoroll .
FROM rust:1.95-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /out && strip /out/bin/mongoroll

FROM debian:bookworm-slim
# An archive's store is verified against the system's roots.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/bin/mongoroll /usr/local/bin/
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
ENV MONGOROLL_CONFIG=/etc/mongoroll/proxy.toml
EXPOSE 27018 9218
ENTRYPOINT ["mongoroll"]
CMD ["serve"]
