name: Prepare the runner
description: Installs Python and buildah, and makes room for environments and images of 10 GB each.
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        sudo rm -rf /opt/ghc /opt/hostedtoolcache/CodeQL /usr/lib/jvm /usr/local/.ghcup \
          /usr/local/julia* /usr/local/lib/android /usr/local/share/powershell \
          /usr/share/{dotnet,miniconda,swift}
        sudo apt-get update
        sudo apt-get install --yes --no-install-recommends buildah
        df -h / /mnt
    - uses: actions/setup-python@v5
      with:
        python-version: "3.11"
