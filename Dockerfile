# Any image with Python 3.11 or newer and its venv module; 3.10 will do for a client.
ARG BASE_IMAGE=python:3.12-slim
FROM ${BASE_IMAGE}

ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1

# "cpu" is conda-forge's CPU build of PyTorch. Anything else is given to `pip install`, such as "torch" for the CUDA
# build, or a wheel's URL. Leave it empty when the base image has PyTorch already.
ARG TORCH=cpu
# An empty EXTRAS gives a client's packages alone.
ARG EXTRAS=server
WORKDIR /opt/hedgerow
COPY deploy/cpu_torch.py ./
RUN if [ "$TORCH" = cpu ]; then \
        python3 -m venv /tmp/installer && /tmp/installer/bin/pip install py-rattler \
        && XDG_CACHE_HOME=/tmp/installer /tmp/installer/bin/python cpu_torch.py /opt/venv ${EXTRAS} \
        && rm -r /tmp/installer && pip install tomli && python -c 'import torch'; \
    else \
        python3 -m venv --system-site-packages /opt/venv && pip install tomli ${TORCH}; \
    fi

# The other dependencies, in a layer that changes to the source do not rebuild. Flower uses uv only to install apps.
COPY pyproject.toml ./
RUN python -c "import sys, tomli; project = tomli.load(open('pyproject.toml', 'rb'))['project']; \
extras = [name for extra in sys.argv[1:] for name in project['optional-dependencies'][extra]]; \
print(*project['dependencies'], *extras, sep='\n')" ${EXTRAS} >requirements.txt \
    && pip install -r requirements.txt \
    && find /opt/venv/lib -type d -name tests -prune -exec rm -r {} + && rm -f /opt/venv/bin/uv

COPY . source
RUN pip install --no-deps ./source && mv source/deploy/compose.sh . && rm -r source \
    && install -d -o 1000 /data /results

# Named here so that any user id works, with or without an account in the image.
ENV HEDGEROW_DATA=/data HOME=/tmp USER=hedgerow
# Not created, so that a privacy budget is kept on a mounted folder or not spent at all.
ENV HEDGEROW_STATE=/state
USER 1000
WORKDIR /results
ENTRYPOINT ["hedgerow"]
CMD ["run"]
