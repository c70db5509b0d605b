PYTHON ?= python3
BIN := .venv/bin
# OpenGL, and what OpenCV and pyrealsense2 link to.
GL_PACKAGES := libegl1 libgl1 libopengl0 libgl1-mesa-dri libegl-mesa0 libosmesa6 libglib2.0-0 libusb-1.0-0

.PHONY: demo test install opengl

demo: .venv/.sim opengl
	$(BIN)/robotstack demo

test: install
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
	@sh scripts/install_opengl.sh $(GL_PACKAGES)
