# The node, with the Python package for imports and exports. From the root of the checkout:
#
#   docker build -f deploy/Dockerfile -t embank:0.1.0 .
#
# That builds for the CPU. For GPUs, run scripts/wheel where the CUDA toolkit is, and add
# `--build-context wheel=dist`.
# This has not run under Docker. docs/deployment.md says what has been tested.

FROM debian:12-slim AS build
WORKDIR /src
COPY scripts/setup scripts/
RUN scripts/setup wheel
COPY . .
RUN scripts/wheel

FROM scratch AS wheel
COPY --from=build /src/dist/ /

FROM debian:12-slim AS python
# Debian drops old versions, so a pinned one would soon fail to install.
# hadolint ignore=DL3008
RUN apt-get update \
  && apt-get install -y --no-install-recommends python3 \
  && rm -rf /var/lib/apt/lists/*

FROM python AS install
# hadolint ignore=DL3008
RUN apt-get update \
  && apt-get install -y --no-install-recommends python3-pip \
  && rm -rf /var/lib/apt/lists/*
COPY --from=wheel /*.whl /wheel/
RUN python3 -m venv --without-pip /opt/embank \
  && pip --python /opt/embank/bin/python install --no-cache-dir /wheel/*.whl

FROM python
# New volumes take the owner of these folders.
RUN groupadd --gid 7400 embank \
  && useradd --uid 7400 --gid 7400 --home-dir /var/lib/embank --shell /usr/sbin/nologin embank \
  && install -d -o embank -g embank -m 0750 /var/lib/embank /srv/embank
COPY --from=install /opt/embank /opt/embank
ENV PATH=/opt/embank/bin:$PATH
USER 7400:7400
VOLUME /var/lib/embank
EXPOSE 7400 7401 7402
# Failures do not count while the tables load, which can take long.
HEALTHCHECK --interval=10s --timeout=10s --start-period=1h \
  CMD ["python3", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 7402); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["embank"]
CMD ["serve", "--listen", "0.0.0.0:7400", "--http", "0.0.0.0:7402", "--data", "/var/lib/embank", "--token-file", "/run/secrets/token"]
