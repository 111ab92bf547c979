services:
  server:
    build: .
    command:
      - serve
      - HuggingFaceTB/SmolLM2-1.7B-Instruct
      - --draft=HuggingFaceTB/SmolLM2-135M-Instruct
      - --host=0.0.0.0
      - --log_format=json
      - --drain_timeout=60
    environment:
      - SPEC_EXEC_API_KEY
      - HF_TOKEN
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - models:/models
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:8000/health').raise_for_status()"]
      start_period: 20m # the first start downloads 3.7 GB
    stop_grace_period: 90s # longer than the drain
    restart: unless-stopped

volumes:
  models:
