# The same file builds on x86-64 and aarch64. Weights are never in the image: the first start
# downloads them to /cache, and builds the plans there for this TensorRT and this GPU.
ARG TRITON_TAG=26.10-py3
FROM nvcr.io/nvidia/tritonserver:${TRITON_TAG}

# The base image puts DALI's packages, with a NumPy 2, ahead of ours, where pip would also take
# them for installed. Its pip constraints are for its own Python.
ENV PYTHONPATH="" PIP_CONSTRAINT=""

USER root
# The torch runtime compiles its kernels' launchers against Python's headers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        curl fonts-dejavu-core g++ gcc python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

# From the image's own Python, since Triton's Python backend is linked against that one.
RUN python3 -m venv /opt/sam3
ENV PATH=/opt/sam3/bin:${PATH} PIP_NO_CACHE_DIR=1

COPY docker/requirements.txt /tmp/
RUN pip install --require-hashes --no-deps --only-binary :all: --requirement /tmp/requirements.txt

COPY docker/install_tensorrt_bindings.sh /tmp/
RUN bash /tmp/install_tensorrt_bindings.sh

COPY pyproject.toml README.md LICENSE /tmp/project/
COPY src /tmp/project/src
COPY docker/entrypoint.sh /usr/local/bin/sam3-entrypoint
RUN pip install --no-deps --no-build-isolation /tmp/project \
    && rm -rf /tmp/project \
    && chmod 755 /usr/local/bin/sam3-entrypoint \
    && groupadd --gid 10001 sam3 \
    # Jetson's GPU devices belong to the video group.
    && useradd --uid 10001 --gid sam3 --groups video --home-dir /cache --no-create-home sam3 \
    && install --directory --owner sam3 --group sam3 /cache

COPY docker/check_image.py /tmp/
RUN pip check && python /tmp/check_image.py /tmp/requirements.txt

ENV HOME=/cache SAM3_CACHE=/cache/sam3 HF_HOME=/cache/huggingface PYTHONUNBUFFERED=1
USER 10001
WORKDIR /cache
VOLUME /cache
EXPOSE 8000 8001 8002
# A first start downloads, exports and builds.
HEALTHCHECK --interval=10s --timeout=8s --start-period=60m CMD ["sam3-entrypoint", "health"]
ENTRYPOINT ["sam3-entrypoint"]
CMD ["serve"]
