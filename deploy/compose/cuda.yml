# A GPU for the server. COMPOSE_FILE in .env adds this file.
# It is apart from the main one because a GPU reservation keeps a host without a GPU from starting at all.
x-cuda: &cuda
  image: batchnorm-service:cuda # or `up` would reuse an image that was built for the CPU
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: 1
            capabilities: [gpu]

services:
  batchnorm:
    <<: *cuda
    build:
      args:
        TORCH_INDEX_URL: ${TORCH_CUDA_INDEX_URL:-} # an index of torch for another CUDA version

  batchnorm-2: *cuda

  demo:
    image: batchnorm-service:cuda
