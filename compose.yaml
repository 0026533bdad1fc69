# Set the variables in the environment, or in a .env file beside this one. See docs/deploying.md.
name: sam3-triton

services:
  server:
    image: sam3-triton
    pull_policy: build
    build:
      context: .
      args:
        TRITON_TAG: ${TRITON_TAG:-26.10-py3}
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
      SAM3_API_KEY: ${SAM3_API_KEY:-}
      CHECKPOINT: ${CHECKPOINT:-${CHECKPOINT_DIR:+/checkpoint}}
      SAM3_TOKENIZER: ${SAM3_TOKENIZER:+/tokenizer}
      RUNTIME: ${RUNTIME:-}
      RESOLUTION: ${RESOLUTION:-}
      PRECISION: ${PRECISION:-}
      MAX_BATCH: ${MAX_BATCH:-}
      SERVE_FLAGS: ${SERVE_FLAGS:-}
      SAM3_KERNELS: ${SAM3_KERNELS:-}
      SAM3_WORKSPACE_MB: ${SAM3_WORKSPACE_MB:-}
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:${HTTP_PORT:-8000}:8000
      - ${BIND_ADDRESS:-127.0.0.1}:${GRPC_PORT:-8001}:8001
      - ${BIND_ADDRESS:-127.0.0.1}:${METRICS_PORT:-8002}:8002
    volumes:
      - cache:/cache
      - type: bind
        source: ${CHECKPOINT_DIR:-./src/sam3_triton/demo/checkpoint}
        target: /checkpoint
        read_only: true
      - type: bind
        source: ${SAM3_TOKENIZER:-./src/sam3_triton/demo/checkpoint}
        target: /tokenizer
        read_only: true
    shm_size: 2gb
    ulimits:
      memlock: -1
    init: true
    restart: unless-stopped
    # Longer than the server takes to answer the requests in flight.
    stop_grace_period: 40s
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  app:
    image: sam3-triton
    pull_policy: never
    command:
      - app
      - --url=server:8001
      - --http-url=http://localhost:${HTTP_PORT:-8000}
    environment:
      GRADIO_PORT: ${GRADIO_PORT:-7860}
      SAM3_API_KEY: ${SAM3_API_KEY:-}
    ports:
      # Not BIND_ADDRESS: the page asks for no key, and uses the server's.
      - ${GRADIO_ADDRESS:-127.0.0.1}:${GRADIO_PORT:-7860}:${GRADIO_PORT:-7860}
    depends_on: [server]
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:${GRADIO_PORT:-7860}/"]
      start_period: 1m
    init: true
    restart: unless-stopped

  label-studio-backend:
    image: sam3-triton
    pull_policy: never
    command: [sam3, label-studio, --url=server:8001, --host=0.0.0.0]
    environment:
      LABEL_STUDIO_URL: ${LABEL_STUDIO_URL:-}
      LABEL_STUDIO_API_KEY: ${LABEL_STUDIO_API_KEY:-}
      SAM3_ALLOW_HOSTS: ${SAM3_ALLOW_HOSTS:-}
      SAM3_BACKEND_PASSWORD: ${SAM3_BACKEND_PASSWORD:-}
      SAM3_API_KEY: ${SAM3_API_KEY:-}
    ports:
      # Not BIND_ADDRESS: it uses the server's key and Label Studio's token for whoever calls.
      - ${BACKEND_ADDRESS:-127.0.0.1}:${BACKEND_PORT:-9090}:9090
    extra_hosts: ["host.docker.internal:host-gateway"]
    depends_on: [server]
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:9090/health"]
      start_period: 1m
    init: true
    restart: unless-stopped

volumes:
  cache:
