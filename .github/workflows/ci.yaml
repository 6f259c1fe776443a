name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      # Each tier has a runner of its own, so that they run side by side.
      matrix:
        target:
          - lint test-gpu # With no GPU, its tests are only imported.
          - test-quick
          - test-browser
          - test-storage
          - test-engine
          - test-cluster
          - test-slow
          - test-install
          - test-images
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      # Some runners have a second disk there.
      QUANTCAL_TESTBED_CACHE: /mnt/testbed
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/prepare
      # As root, for the test cluster's namespaces.
      - run: |
          sudo git config --system --add safe.directory '*'
          sudo --preserve-env --set-home env "PATH=$PATH" make ${{ matrix.target }}

  publish:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the chart's version
        run: |
          grep -xF "version: ${GITHUB_REF_NAME#v}" helm/quantcal/Chart.yaml
      - uses: ./.github/actions/prepare
      - uses: azure/setup-helm@v4
      - name: Publish the images, and then the chart that names them
        env:
          TOKEN: ${{ github.token }}
        run: |
          registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}
          sudo buildah login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          sudo make push REGISTRY="$registry"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          make chart REGISTRY="$registry"
          helm push dist/quantcal-*.tgz "oci://$registry/charts"
