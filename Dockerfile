# docker build -t atomjit .                                   serves sevennet-0 on the CPU
# docker build -t atomjit --build-arg MODEL=nequix-oam-1 .    another model, by name
# docker build -t atomjit --build-arg CUDA=13 .               JAX for CUDA 12 or 13; run it with --gpus all

FROM python:3.11-slim-bookworm AS convert
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN python -m venv /opt/converter \
 && /opt/converter/bin/pip install --no-cache-dir --constraint constraints.txt ".[sevennet,compiler]"
ARG MODEL=sevennet-0
RUN mkdir -p /opt/models /opt/home/.cache/atomjit \
 && /opt/converter/bin/atomjit export "${MODEL}" "/opt/models/${MODEL}.atomjit"

FROM python:3.11-slim-bookworm AS install
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
ARG CUDA=""
# The kernel is compiled at the first start, for the CPU that it finds, so the image carries a small compiler.
RUN python -m venv /opt/venv \
 && /opt/venv/bin/pip install --no-cache-dir --constraint constraints.txt ".[compiler]" "jax${CUDA:+[cuda${CUDA}]}"

FROM python:3.11-slim-bookworm
COPY --from=install /opt/venv /opt/venv
COPY --from=convert /opt/models /opt/models
COPY --from=convert --chown=10001:10001 /opt/home /home/atomjit
ARG MODEL=sevennet-0
ENV PATH="/opt/venv/bin:${PATH}" HOME=/home/atomjit MODEL="${MODEL}" PORT=8000
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=300s \
  CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['PORT'])); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
# exec hands SIGTERM to the server. Arguments of `docker run` are added to the command.
ENTRYPOINT ["sh", "-c", "exec atomjit serve --host 0.0.0.0 --port \"$PORT\" --model \"/opt/models/$MODEL.atomjit\" \"$@\"", "atomjit"]
