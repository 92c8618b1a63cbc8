# Two targets: `operator`, and `runtime`, which the driver, Ray's head and the workers share.
# A base needs Python 3.11 or later with venv. The runtime's also needs bash, Python's headers, and apt.
# CUDA comes with the torch wheels.
ARG OPERATOR_BASE=python:3.11-slim-bookworm
ARG RUNTIME_BASE=python:3.11-slim-bookworm

FROM ${OPERATOR_BASE} AS operator
ENV PATH=/opt/rljob/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /opt/rljob/src
COPY pyproject.toml constraints.txt ./
RUN python3 -m venv /opt/rljob && pip install --no-cache-dir 'pip>=25.1' \
    && pip install --no-cache-dir -c constraints.txt --group operator
COPY . .
RUN pip install --no-cache-dir --no-deps .
USER 1000:1000
ENTRYPOINT ["rljob-operator"]
CMD ["run"]

FROM ${RUNTIME_BASE} AS runtime
# Triton compiles its launchers when a job runs, and the sandbox filters system calls with libseccomp.
# Without libibverbs and its providers, NCCL silently falls back from InfiniBand and RoCE to TCP.
RUN { command -v g++ && ldconfig -p | grep libseccomp && ldconfig -p | grep libibverbs; } \
    || { apt-get update && apt-get install -y --no-install-recommends g++ libseccomp2 libibverbs1 ibverbs-providers \
        && rm -rf /var/lib/apt/lists/*; }
# Python's image has no bytecode for the standard library, and a pod cannot write any.
RUN python3 -m compileall -q -x '/tests?/|-packages/' "$(python3 -c 'import os; print(os.path.dirname(os.__file__))')"
ENV PATH=/opt/rljob/bin:$PATH:/usr/local/nvidia/bin PYTHONUNBUFFERED=1
# GKE mounts the NVIDIA driver here. Elsewhere the container toolkit injects it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /opt/rljob/src
COPY pyproject.toml constraints.txt ./
ARG EXTRAS="vllm fla s3 gcs azure mcp wandb tensorboard"
RUN python3 -m venv /opt/rljob && pip install --no-cache-dir uv \
    && uv pip install --no-cache --compile-bytecode --python /opt/rljob -c constraints.txt -r pyproject.toml \
        $(for extra in $EXTRAS; do echo --extra "$extra"; done)
COPY . .
RUN pip install --no-cache-dir --no-deps . && useradd --uid 1000 --create-home rljob
USER 1000:1000
WORKDIR /home/rljob
CMD ["rljob", "--help"]
