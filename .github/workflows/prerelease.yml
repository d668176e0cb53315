name: Newest jax

# JAX releases about monthly. This finds what the next release breaks before users do.
on:
  schedule:
    - cron: "17 5 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  nightly:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install ".[cpu,test]"
      # To test nightly builds too, set this variable of the repository to the index that JAX's manual names.
      - run: pip install --upgrade --pre jax jaxlib
        env:
          PIP_EXTRA_INDEX_URL: ${{ vars.JAX_NIGHTLY_INDEX }}
      - run: anygpu doctor
      - run: anygpu bench mobilenet --examples 8
      - run: pytest -n auto tests/test_compat.py tests/plugin tests/kernels tests/compiler/frontend
