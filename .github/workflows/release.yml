# Publishes the image, the chart and the wheel for a tag such as v0.1.0. docs/install.md lists the settings it needs.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  REPOSITORY: ${{ vars.REGISTRY }}/${{ vars.REGISTRY_PATH }}

jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Check the tag against the package's version
        run: |
          version=$(python -c 'import tomllib; print(tomllib.load(open("pyproject.toml", "rb"))["project"]["version"])')
          [ "v$version" = "$GITHUB_REF_NAME" ] || { echo "::error::pyproject.toml has version $version"; exit 1; }
      - run: make lint test
      - run: .venv/bin/python -m build
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  image-and-chart:
    needs: build
    runs-on: ubuntu-24.04
    environment: release
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - uses: azure/setup-helm@v4
      - name: Run the demo in the image, on each architecture
        run: |
          for platform in linux/amd64 linux/arm64; do
            docker buildx build --file Containerfile --platform "$platform" --load --tag candidate .
            docker run --rm --platform "$platform" --read-only --tmpfs /tmp candidate demo
          done
      - uses: docker/login-action@v3
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ secrets.REGISTRY_USER }}
          password: ${{ secrets.REGISTRY_PASSWORD }}
      - name: Push the image
        run: |
          docker buildx build --file Containerfile --platform linux/amd64,linux/arm64 --push \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --label "org.opencontainers.image.revision=$GITHUB_SHA" \
            --tag "$REPOSITORY/devlet:${GITHUB_REF_NAME#v}" .
      - name: Push the chart, with that image as its default
        run: |
          version=${GITHUB_REF_NAME#v}
          sed -i "s|^image:.*|image: $REPOSITORY/devlet:$version|" chart/devlet/values.yaml
          helm package chart/devlet --version "$version" --app-version "$version"
          helm push "devlet-$version.tgz" "oci://$REPOSITORY/charts"

  # Last, as an index never takes a version twice.
  wheel:
    needs: image-and-chart
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
