# Gives the clients a GPU, and PyTorch's CUDA build: docker compose -f docker-compose.yml -f docker-compose.gpu.yml up

x-image: &image ${HEDGEROW_IMAGE:-hedgerow:cuda}

services:
  setup:
    image: *image
    build:
      context: .
      args:
        TORCH: ${HEDGEROW_TORCH-torch}
  server:
    image: *image
  client:
    image: *image
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
