FROM python:3.11-slim-bookworm AS base
# numba keys its cache by CPU. One named target makes the kernels compiled here valid on every host.
ARG CPU=generic
ENV PATH=/opt/mvt/bin:$PATH \
    NUMBA_CPU_NAME=$CPU \
    NUMBA_CPU_FEATURES="" \
    NUMBA_CACHE_DIR=/tmp/kernels \
    MPLCONFIGDIR=/tmp/matplotlib \
    OPENBLAS_NUM_THREADS=1

FROM base AS build
WORKDIR /source
COPY . .
RUN deploy/image/install /opt/mvt

FROM base
COPY --from=build /opt/mvt /opt/mvt
# A volume that is mounted here gets this owner.
RUN install -d -o 10001 -g 10001 /applied
USER 10001:10001
EXPOSE 8080 8090 9108
ENTRYPOINT ["/opt/mvt/bin/mvt-start"]
CMD ["--help"]
