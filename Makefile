PYTHON ?= python3
BIN := .venv/bin
# OpenGL, and what OpenCV and pyrealsense2 link to.
GL_PACKAGES := libegl1 libgl1 libopengl0 libgl1-mesa-dri libegl-mesa0 libosmesa6 libglib2.0-0 libusb-1.0-0

.PHONY: demo test docs install compiler opengl browser ros

demo: .venv/.sim opengl
	$(BIN)/robotstack demo

test: install browser ros
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build
	$(BIN)/python -m compileall -q robotstack # once, rather than in every process that a test starts
	$(BIN)/pytest --numprocesses 2 --dist loadscope

docs: install
	$(BIN)/mkdocs build

install: .venv/.all,dev opengl

# The stamp's name is the list of extras that it stands for.
.venv/.%: pyproject.toml constraints.txt | compiler
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[$*]"
	touch $@

# robosuite depends on evdev, which pip builds from source.
compiler:
	@sh scripts/install_packages.sh gcc libc6-dev
	@$(PYTHON) -c 'import os, sysconfig; exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))' \
		|| sh scripts/install_packages.sh python3-dev

opengl:
	@sh scripts/install_packages.sh $(GL_PACKAGES)

# For the tests of the pages, which skip without it. Elsewhere than on Debian it has other names.
browser:
	@! grep -qs '^ID=debian' /etc/os-release || sh scripts/install_packages.sh chromium

# For the tests of the Interbotix driver's bridge, which skip without a real ROS 1.
ros:
	@! grep -qs '^ID=debian' /etc/os-release || sh scripts/install_packages.sh python3-rospy python3-rosmaster python3-sensor-msgs
