# A service for one model. This file has not been built or run: see docs/serving.md.
FROM python:3.12-slim
COPY . /source
RUN pip install --no-cache-dir "/source[heic]" && rm -r /source && useradd --create-home model
USER model
EXPOSE 8000
HEALTHCHECK --start-period=2m CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
# It needs a token: $DRE_TOKEN, or else one that it makes up and prints.
ENV PYTHONUNBUFFERED=1
ENTRYPOINT ["dre-jax", "serve", "/model.safetensors", "--host", "0.0.0.0"]
