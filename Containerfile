# Builds an image whose command is `tokenmill serve`. docs/guide/deploy.md shows how to run it.
ARG PYTHON_IMAGE=docker.io/library/python:3.13-slim

FROM ${PYTHON_IMAGE} AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN python3 -m venv /opt/tokenmill && /opt/tokenmill/bin/pip install --no-cache-dir .

FROM ${PYTHON_IMAGE}
COPY --from=build /opt/tokenmill /opt/tokenmill
RUN useradd --uid 10001 --home-dir /data --create-home tokenmill
# Models, packed weights and compiled kernels all go to /data, so that they outlast the container.
ENV PATH=/opt/tokenmill/bin:$PATH \
    TOKENMILL_CACHE=/data/tokenmill \
    HF_HOME=/data/huggingface \
    TOKENMILL_HOST=0.0.0.0
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8080
ENTRYPOINT ["tokenmill"]
CMD ["serve"]
