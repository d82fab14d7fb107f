# An image that runs one node or one instance. See docs/how-to/containers.md.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
ARG EXTRAS=ha,kafka,sql
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY channels channels
COPY qmgr qmgr
RUN python -m venv /opt/qmgr && /opt/qmgr/bin/pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

FROM ${BASE}
COPY --from=build /opt/qmgr /opt/qmgr
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /var/lib/qmgr --shell /usr/sbin/nologin qmgr \
    && install -d -o qmgr -g qmgr /var/lib/qmgr
ENV PATH=/opt/qmgr/bin:$PATH QMGR_CONFIG=/etc/qmgr/qmgr.toml
USER 10001:10001
WORKDIR /var/lib/qmgr
VOLUME /var/lib/qmgr
EXPOSE 1414 5671 9414
# As PID 1, Python would lose a SIGTERM that arrives while it starts. qmgr unblocks the signal.
ENTRYPOINT ["env", "--block-signal=TERM", "qmgr"]
CMD ["run"]
