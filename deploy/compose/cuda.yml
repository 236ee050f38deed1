# docker compose -f docker-compose.yml -f deploy/compose/cuda.yml up
# Apart from the main file because a GPU reservation keeps a host without one from starting at all.
services:
  batchnorm:
    image: batchnorm-service:cuda # or `up` would reuse an image that was built for the CPU
    build:
      args:
        TORCH_INDEX_URL: ${TORCH_CUDA_INDEX_URL:-} # an index of torch for another CUDA version
    environment:
      BN_DEVICE: ${BN_DEVICE:-auto}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  demo:
    image: batchnorm-service:cuda
