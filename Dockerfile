# The server for a CPU. The first stage has the compiler, and only its environment is kept.
FROM python:3.12-slim AS build
RUN apt-get update -q && apt-get install -qy --no-install-recommends g++
RUN python -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source

# torch comes first, as its CPU build: the default one brings gigabytes of CUDA libraries.
COPY constraints.txt .
RUN pip install --no-deps --index-url https://download.pytorch.org/whl/cpu "$(grep '^torch==' constraints.txt)"
COPY . .
RUN pip install -c constraints.txt .
# The kernels are optional to pip, but an image without them would be many times slower.
RUN ls /opt/venv/lib/python*/site-packages/spec_exec/kernels/cpu/_native*.so

FROM python:3.12-slim
COPY --from=build /opt/venv /opt/venv
RUN useradd --create-home server && install -d -o server /models
USER server
ENV PATH=/opt/venv/bin:$PATH HF_HOME=/models
EXPOSE 8000
ENTRYPOINT ["spec-exec"]
CMD ["--help"]
