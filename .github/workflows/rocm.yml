name: ROCm

# No pull_request trigger: only what is pushed to this repository reaches a self-hosted runner.
on:
  push:
    branches: ["**"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: rocm-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    # Set this variable once a runner with the label exists. It needs Python, make, a C++ compiler and GoogleTest.
    if: vars.ROCM_RUNNER == 'true'
    runs-on: [self-hosted, linux, rocm]
    timeout-minutes: 60
    env:
      TORCH_INDEX: ${{ vars.ROCM_TORCH_INDEX }}
      TEST_OPTIONS: --gemm-require-gpu
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: make test
      - run: make test-native
      - run: make selftest
        if: ${{ !cancelled() }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: selftest-rocm
          path: gemm-backends-selftest.json
