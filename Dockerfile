# Any image with Python 3.11 or later and its venv module will do.
ARG BASE_IMAGE=python:3.11-slim
FROM ${BASE_IMAGE}

ENV PATH=/opt/dksvd/bin:$PATH NUMBA_CACHE_DIR=/var/cache/dksvd PIP_NO_CACHE_DIR=1

# The dependencies have a layer of their own, so that a change to the code rebuilds in seconds.
COPY pyproject.toml /src/
COPY dksvd/base/version.py /src/dksvd/base/
RUN python3 -m venv /opt/dksvd && touch /src/README.md && pip install '/src[dp,metrics]'

COPY . /src/
# Numba ignores a cache that it cannot write to, and a container may be given any user.
RUN pip install --no-deps --force-reinstall /src && rm -r /src \
    && python -c 'from dksvd.pipeline.warm_up import warm_up; warm_up()' \
    && chmod -R a+rwX "$NUMBA_CACHE_DIR" \
    && useradd --uid 10001 --user-group --create-home dksvd

USER 10001:10001
WORKDIR /home/dksvd
ENTRYPOINT ["dksvd"]
CMD ["--help"]
