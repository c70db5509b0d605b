PYTHON ?= python3
BIN := .venv/bin
# OpenGL, and what OpenCV and pyrealsense2 link to.
GL_PACKAGES := libegl1 libgl1 libopengl0 libgl1-mesa-dri libegl-mesa0 libosmesa6 libglib2.0-0 libusb-1.0-0

.PHONY: demo test install opengl browser

demo: .venv/.sim opengl
	$(BIN)/robotstack demo

test: install browser
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist loadscope

install: .venv/.all,dev opengl

# The stamp's name is the list of extras that it stands for.
.venv/.%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[$*]"
	touch $@

opengl:
	@sh scripts/install_packages.sh $(GL_PACKAGES)

# For the tests of the pages, which skip without it. Elsewhere than on Debian it has other names.
browser:
	@! grep -qs '^ID=debian' /etc/os-release || sh scripts/install_packages.sh chromium
