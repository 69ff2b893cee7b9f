# kinrec and its server, without PyTorch. docs/deployment.md has the commands.
FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/kinrec \
    && /opt/kinrec/bin/pip install --no-cache-dir --constraint requirements.lock '.[serve]'

FROM python:3.11-slim
# LightGBM needs libgomp to fit.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /data kinrec \
    && install --directory --owner kinrec --mode 0700 /data
COPY --from=build /opt/kinrec /opt/kinrec
# Kernels are compiled for the host's CPU on the first start, and kept in the volume.
ENV PATH=/opt/kinrec/bin:$PATH NUMBA_CACHE_DIR=/data/.kernel-cache KINREC_HOST=0.0.0.0
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=5m \
    CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["kinrec"]
CMD ["serve", "shop.kinrec"]
