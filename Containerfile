# docs/install.md shows how to build this, and how to add a driver to it.
ARG BASE=python:3.11-slim

# The wheel is pure Python, so it is built once, without emulation.
FROM --platform=$BUILDPLATFORM ${BASE} AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir=/wheel /source

FROM ${BASE}
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
# The base has no bytecode for the standard library, and a read-only root would have it compiled at every start.
RUN --mount=type=bind,from=wheel,source=/wheel,target=/wheel \
    pip install --only-binary=:all: /wheel/*.whl && \
    python -m compileall -q -x '/(site-packages|test|tests|lib2to3|idlelib|tkinter|turtledemo)/' \
      "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
LABEL org.opencontainers.image.title=devlet org.opencontainers.image.licenses=Apache-2.0
ENTRYPOINT ["devlet"]
CMD ["--help"]
