# The image for a run on TPUs: head, learner, samplers and scorers all use it.
FROM --platform=linux/amd64 python:3.12.12-slim-bookworm

# Without bytecode, Ray's agent can take so long to import that the raylet gives up on it.
ENV UV_SYSTEM_PYTHON=1 UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1

# The dependencies first, so that a change to paceline rebuilds only the last layers. The manifests' --requirements
# installs against the same constraints file.
COPY pyproject.toml constraints.txt /opt/
RUN pip install uv==0.13.15
RUN uv pip install --constraints /opt/constraints.txt --requirements /opt/pyproject.toml --extra tpu --extra wandb --extra sandbox

COPY . /opt/paceline/
RUN uv pip install --no-deps /opt/paceline

RUN useradd --create-home --uid 1000 paceline
USER 1000
WORKDIR /home/paceline
COPY run.py ./
CMD ["paceline", "--help"]
