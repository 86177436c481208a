# docker build --target cpu -t skyvigil .
# docker build --target cuda -t skyvigil:cuda .
FROM python:3.12-slim AS base
ENV PIP_NO_CACHE_DIR=1 PATH=/opt/venv/bin:$PATH
RUN python -m venv /opt/venv && useradd --create-home --uid 1000 skyvigil
WORKDIR /home/skyvigil
ENTRYPOINT ["skyvigil"]
CMD ["--help"]

FROM base AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source && cp /source/constraints.txt /wheels

# On Linux, PyPI's torch brings the CUDA libraries; the host needs only a driver.
FROM base AS cuda
RUN --mount=type=bind,from=wheel,source=/wheels,target=/wheels \
    pip install --constraint /wheels/constraints.txt "skyvigil[sweeps]@file://$(ls /wheels/*.whl)"
USER 1000

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN --mount=type=bind,from=wheel,source=/wheels,target=/wheels \
    pip install --constraint /wheels/constraints.txt --index-url "$TORCH_INDEX" torch \
    && pip install --constraint /wheels/constraints.txt /wheels/*.whl
USER 1000
