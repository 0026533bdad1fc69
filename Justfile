# Arguments reach each command as they were typed, through "$@".
set positional-arguments
# The file that Docker Compose reads too.
set dotenv-load

# Outside an environment that has the project, uv makes one.
installed := `command -v sam3 || true`
run := if installed == "" { "uv run " } else { "" }
run_tests := if installed == "" { "uv run --extra cpu " } else { "" }
run_light := if installed == "" { "uv run --no-default-groups " } else { "" }

[private]
default:
    @{{ quote(just_executable()) }} --list --unsorted

# Start Triton with the demo model, segment its sample and stop. Needs no GPU, token or Docker
[no-cd]
demo *args:
    @{{ run }}sam3 demo "$@"

# Serve in Docker, on TensorRT. Arguments go to `docker compose up`: app, --detach
serve *args: preflight
    docker compose up server "$@"

# Check what `just serve` needs: GPU, Docker, disk and access to the weights
preflight:
    @{{ run_light }}sam3 doctor --docker

# Stop the containers. The cache stays
stop:
    docker compose down

# Run a sam3 command in a new container of the server's: just in-docker verify
in-docker +args:
    @docker compose run --rm server "$@"

# Serve on this machine, without Docker
[no-cd]
serve-local *args:
    @{{ run }}sam3 serve "$@"

# Open the web app
[no-cd]
app *args:
    @{{ run }}sam3 app "$@"

# Be Label Studio's ML back end
[no-cd]
label-studio *args:
    @{{ run }}sam3 label-studio "$@"

# Segment one image
[no-cd]
segment *args:
    @{{ run }}sam3 segment "$@"

# Outline the objects that clicks or boxes point at
[no-cd]
select *args:
    @{{ run }}sam3 select "$@"

# Export the stages to ONNX
[no-cd]
export *args:
    @{{ run }}sam3 export "$@"

# Build TensorRT plans
[no-cd]
build *args:
    @{{ run }}sam3 build "$@"

# Compare a runtime, or a running server, with transformers
[no-cd]
verify *args:
    @{{ run }}sam3 verify "$@"

# Say what works on this machine, and how to mend the rest
doctor *args:
    @{{ run_light }}sam3 doctor "$@"

# Measure speed
[no-cd]
bench *args:
    @{{ run }}sam3 bench "$@"

# Load a server with varied requests, and watch its memory
soak *args:
    @{{ run }}python scripts/soak.py "$@"

# Check style, types, imports and shell scripts
lint:
    {{ run }}ruff check
    {{ run }}ruff format --check
    {{ run }}mypy
    {{ run }}lint-imports
    {{ run }}shellcheck docker/*.sh scripts/*.sh

# Run the tests
test *args:
    @{{ run_tests }}pytest --numprocesses auto --dist loadgroup --no-loadscope-reorder "$@"

# Test with the real Label Studio, in Chromium. uv gives it an environment of its own
test-label-studio command="uv tool run label-studio@1.23.2":
    @SAM3_LABEL_STUDIO="$1" {{ run_tests }}pytest tests/annotation/test_real_label_studio.py

# Replay the Dockerfile without Docker, and serve from it. Needs root, on Debian or Ubuntu
replay python="python3.12":
    @SAM3_REPLAY_PYTHON="$1" {{ run_tests }}pytest --capture=no tests/project/docker/test_replay.py

# Write the Docker image's hashed dependencies again, after a change to pyproject.toml
requirements:
    uv export --quiet --no-default-groups --group docker --extra gpu --prune nvidia-pytriton \
        --no-emit-project --no-header --no-annotate --output-file docker/requirements.txt
