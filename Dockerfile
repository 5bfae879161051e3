# kvbaton, from the root of the checkout. docs/docker.md has the rest.
#
#     docker build --tag kvbaton:cpu .
#     docker build --tag kvbaton:cuda --target cuda .

FROM debian:12-slim AS base
# Debian's archive keeps only the current version of a package, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl python3 tini \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/kvbaton/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin


FROM base AS build
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/kvbaton/venv
WORKDIR /source
COPY constraints.txt .


# PyPI's torch is the CUDA build, which is gigabytes larger.
FROM build AS build-cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX" torch
COPY . .
# The native kernels are optional in a plain install, but an image without them would only be slow.
RUN pip install --no-cache-dir --constraint constraints.txt . \
    && python -P -c "import kvbaton.engine.backends.cpu._native"


# torch brings CUDA's libraries and NCCL, and the host lends its driver, so the image needs no toolkit.
FROM build AS build-cuda
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt torch
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt ".[cuda]"


FROM base AS runtime
# The links are for login shells, which reset PATH. Some versions of KubeRay run `ray` in one.
RUN useradd --uid 10001 --user-group --create-home kvbaton \
    && ln -s /opt/kvbaton/venv/bin/ray /opt/kvbaton/venv/bin/kvbaton /usr/local/bin/
COPY configs/run_node.py configs/wait_for_nodes.py /opt/kvbaton/
ENV HOME=/home/kvbaton HF_HUB_DISABLE_TELEMETRY=1
WORKDIR /home/kvbaton
EXPOSE 8000
HEALTHCHECK --start-period=1h \
    CMD ["curl", "--fail", "--silent", "--noproxy", "*", "http://127.0.0.1:8000/health"]
# tini passes SIGTERM to `serve` alone, which drains, and reaps what Ray leaves.
ENTRYPOINT ["tini", "--", "kvbaton", "serve", "--server-host", "0.0.0.0"]


FROM runtime AS cuda
# Triton compiles a small C module as it starts.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build-cuda /opt/kvbaton/venv /opt/kvbaton/venv
# Some Kubernetes hosts mount the driver in that folder.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001


FROM runtime AS cpu
COPY --from=build-cpu /opt/kvbaton/venv /opt/kvbaton/venv
USER 10001:10001
