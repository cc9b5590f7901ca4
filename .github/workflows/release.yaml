# THIS WORKFLOW HAS NEVER BEEN RUN. The tests check it with actionlint, and they run deploy/release.
#
# A tag such as v0.3.0 publishes the image, the chart and a GitHub release, for amd64. It needs the variable
# IMAGE_REPOSITORY (HOST/PATH), and the secrets REGISTRY_USER and REGISTRY_PASSWORD for that host.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    env:
      REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: azure/setup-helm@v4
      - name: Install Rust and buildah
        run: |
          rust=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
          rustup toolchain install --profile minimal "$rust"
          rustup default "$rust"
          sudo apt-get update
          sudo apt-get install -y buildah
      - name: Check that the tag names this version
        run: grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - name: Run the tests that need no cluster
        run: cargo test --locked
      - name: Log in to the registry
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          buildah login --username "$REGISTRY_USER" --password-stdin "${REPOSITORY%%/*}" <<<"$REGISTRY_PASSWORD"
          helm registry login --username "$REGISTRY_USER" --password-stdin "${REPOSITORY%%/*}" <<<"$REGISTRY_PASSWORD"
      - name: Build, and push the image and the chart
        run: |
          deploy/release --push "$REPOSITORY" dist
          helm push "dist/hangup-${GITHUB_REF_NAME#v}.tgz" "oci://${REPOSITORY%/*}/charts"
      - name: Publish the files
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
