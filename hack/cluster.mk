# Kubernetes: the programs for the tests, the cluster tests and the images.

VERSION := $(shell sed -n 's/^appVersion: //p' charts/rljob/Chart.yaml)
DOCKER ?= docker
IMAGE = $(if $(REGISTRY),$(REGISTRY)/)rljob-$$target:$(VERSION)
# `own` runs `make e2e` on kubectl's current cluster, with the images that `make images` pushed to REGISTRY.
CLUSTER ?= private
E2E = e2e and not nightly

.PHONY: tools e2e e2e-nightly e2e-images images chart

tools:  ## Installs an API server, kubectl, helm and an S3 server into .tools
	hack/tools.sh test

e2e: install  ## The cluster tests, on a private cluster or with CLUSTER=own
ifeq ($(CLUSTER),own)
	hack/tools.sh test
	RLJOB_E2E_IMAGES='$(if $(REGISTRY),$(REGISTRY)/)rljob-{}:$(VERSION)' $(BIN)/pytest -m '$(E2E)' tests/e2e $(ARGS)
else
	hack/tools.sh e2e
	hack/e2e.sh thin -m '$(E2E)' $(ARGS)
endif

e2e-nightly: E2E = e2e and nightly
e2e-nightly: e2e  ## The cluster tests for which no change waits

e2e-images: install  ## Builds both targets of the Dockerfile with buildah, and trains on them
	hack/tools.sh images
	hack/e2e.sh real -k test_a_job_trains_and_releases_its_cluster $(ARGS)

images:  ## Builds both images, and pushes them if REGISTRY is set
	for target in operator runtime; do \
		$(DOCKER) build --target $$target --tag $(IMAGE) $(ARGS) . || exit; \
	done
	$(if $(REGISTRY),for target in operator runtime; do $(DOCKER) push $(IMAGE) || exit; done)

chart:  ## Packages the chart into dist, and if REGISTRY is set, points it at the images there and pushes it
	rm -rf build/chart && mkdir -p build && cp -r charts/rljob build/chart
	sed 's,^registry: .*,registry: "$(REGISTRY)",' charts/rljob/values.yaml >build/chart/values.yaml
	helm package build/chart --destination dist
	$(if $(REGISTRY),helm push dist/rljob-$(VERSION).tgz oci://$(REGISTRY)/charts)
