# From the checkout: docker build --file docker/Dockerfile --tag shardmill .
FROM python:3.11-slim AS build
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY shardmill /source/shardmill
COPY flows /source/flows
COPY tasks /source/tasks
# These are all that a build can need, except PyTorch for classifiers. To add that, append transformers.
ARG EXTRAS=azure,curate,delta,fasttext,gcs,html,jobqueue,trafilatura,warc,xlsx
RUN python -m venv /opt/shardmill \
    && /opt/shardmill/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[$EXTRAS]"

FROM python:3.11-slim
COPY --from=build /opt/shardmill /opt/shardmill
RUN useradd --create-home --uid 1000 shardmill
USER shardmill
WORKDIR /home/shardmill
ENV PATH=/opt/shardmill/bin:$PATH \
    DO_NOT_TRACK=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PREFECT_UI_STATIC_DIRECTORY=/home/shardmill/prefect-ui
CMD ["shardmill", "--help"]
