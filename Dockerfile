# docker build -t jaxserve .                                          a gateway, or a CPU replica
# docker build -t jaxserve:cuda --build-arg EXTRAS=cuda,redis,tracing .
# docker build -t jaxserve:tpu --build-arg EXTRAS=tpu,redis,tracing .
FROM python:3.12-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
ARG EXTRAS=redis,kafka,tracing
WORKDIR /source
COPY . .
RUN python -m venv /opt/jaxserve && /opt/jaxserve/bin/pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

FROM python:3.12-slim
ARG EXTRAS=redis,kafka,tracing
# Triton builds a small C module when it first meets a GPU.
RUN case "${EXTRAS}" in *cuda*) apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
        && rm -rf /var/lib/apt/lists/* ;; esac \
    && useradd --create-home --uid 10001 jaxserve
COPY --from=build /opt/jaxserve /opt/jaxserve
ENV PATH=/opt/jaxserve/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
WORKDIR /home/jaxserve
EXPOSE 8000 50051
ENTRYPOINT ["jaxserve"]
CMD ["--help"]
