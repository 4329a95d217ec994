# One image for the server and for a site. From the checkout's root:
#   docker build -f containers/Dockerfile -t undrift .
#   docker build -f containers/Dockerfile -t undrift:cuda --build-arg DEVICE=cuda .
FROM python:3.11-slim-bookworm

ARG DEVICE=cpu
ENV PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY constraints.txt .
# PyPI's PyTorch brings its own CUDA libraries, so a host needs only the driver.
RUN case "$DEVICE" in \
      cpu) pip install -c constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch ;; \
      cuda) pip install -c constraints.txt torch ;; \
      *) echo "DEVICE must be cpu or cuda" >&2; exit 2 ;; \
    esac
COPY . .
RUN pip install -c constraints.txt . && useradd --uid 1000 undrift

# Mount a federation's folder here, or a site's. Nothing else is written but /tmp.
WORKDIR /work
USER undrift
ENV HOME=/tmp USER=undrift HF_HOME=/work/cache/huggingface
ENV FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
CMD ["./start.sh"]
