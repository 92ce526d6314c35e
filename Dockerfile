# For a GPU, and for a CPU too:  docker build -t umekomi .
# Smaller, for a CPU alone:      docker build -t umekomi --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu .
# docs/server.md says how to run it.
ARG BASE=docker.io/library/python:3.14-slim
FROM $BASE

# Triton needs a C compiler while it runs, and gensim's build one for C++. CUDA's libraries come with torch.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc g++ libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/umekomi
ENV PATH=/opt/umekomi/bin:$PATH

# torch is installed in a step of its own, so that a change to umekomi doesn't download it again.
ARG TORCH_INDEX=
COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch
COPY scripts/install-gensim /src/
RUN PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/src/constraints.txt /src/install-gensim
COPY pyproject.toml setup.cfg README.md /src/
COPY client /src/client
COPY server /src/server
COPY shared /src/shared
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[server,mecab,sudachi]" && rm -rf /src

# The home folder holds the keys, the hub's cache, and the kernels that Numba and Triton compile.
RUN useradd --uid 10001 --create-home --home-dir /data umekomi
USER 10001
WORKDIR /data
VOLUME /data
ENV HOME=/data UMEKOMI_HOST=0.0.0.0 UMEKOMI_HTTP_PORT=8080
EXPOSE 5550 8080

# The first start may download a model.
HEALTHCHECK --start-period=15m --timeout=10s CMD ["umekomi-server", "health"]
ENTRYPOINT ["umekomi-server"]
CMD ["serve"]
