# From the repository's root:
#   docker build -f deploy/container/Dockerfile --target daemon -t space-kernels .
#   docker build -f deploy/container/Dockerfile --target singleuser -t space-kernels-singleuser .

FROM debian:trixie-slim AS base
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates python3 python3-venv \
 && rm -rf /var/lib/apt/lists/* \
 && python3 -m venv /opt/space-kernels
ENV PATH=/opt/space-kernels/bin:$PATH LANG=C.UTF-8


# Every node gets the same guest image and Firecracker, which a kernel needs in order to move.
FROM base AS build
RUN apt-get update \
 && apt-get install -y --no-install-recommends debian-archive-keyring mmdebstrap squashfs-tools
RUN --mount=target=/source pip install --no-cache-dir '/source[aws,s3,vault]'
# To add an image, build and export it here in the same way.
RUN mkdir /images \
 && space-kernels image build default \
 && space-kernels image export default /images/default.tar
RUN python -c 'import pathlib, space_kernels.vmm.release as r; r.fetch(pathlib.Path("/programs"))' \
 && mv /programs/firecracker-* /programs/firecracker \
 && mv /programs/jailer-* /programs/jailer


FROM base AS daemon
# For a trial on nodes with no KVM: --build-arg MORE_PACKAGES=qemu-system-x86
ARG MORE_PACKAGES
RUN apt-get update \
 && apt-get install -y --no-install-recommends e2fsprogs nftables $MORE_PACKAGES \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /programs/ /usr/local/bin/
COPY --from=build /images/ /usr/local/share/space-kernels/images/
COPY --from=build /opt/space-kernels/ /opt/space-kernels/
COPY deploy/supervise /usr/local/libexec/space-kernels/supervise
COPY deploy/container/entry /usr/local/libexec/space-kernels/entry
ENTRYPOINT ["/usr/local/libexec/space-kernels/entry"]


FROM base AS singleuser
# The same major version as the Hub's.
ARG JUPYTERHUB=5
RUN apt-get update \
 && apt-get install -y --no-install-recommends tini \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --create-home --uid 1000 --gid users jovyan
RUN --mount=target=/source pip install --no-cache-dir '/source[lab]' "jupyterhub==$JUPYTERHUB.*"
ENV HOME=/home/jovyan
USER 1000
WORKDIR /home/jovyan
ENTRYPOINT ["tini", "--"]
CMD ["jupyterhub-singleuser"]
