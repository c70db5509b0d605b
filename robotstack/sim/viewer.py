"""This module shows a simulated scene in a browser with viser, which draws it there and not in MuJoCo."""

import asyncio
import io
import logging
import threading
from collections.abc import Callable
from contextlib import redirect_stdout
from http import HTTPStatus
from types import NoneType
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import mujoco
import numpy as np
import trimesh
import viser
from websockets.asyncio import server as websockets
from websockets.http11 import Request, Response

from robotstack.core.messages import RobotstackError
from robotstack.sim.renderer import copy_pose

_HOST, _FIRST_PORT = "127.0.0.1", 8080  # viser takes the next port that is free
_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' blob: data:; frame-ancestors 'none'"
"""The browser then loads nothing from elsewhere, such as the analytics script in viser's page."""
_VISIBLE_GROUPS = 3  # MuJoCo draws the groups 0 to 2
_CLOSES_WITHIN = 3.0  # seconds
_MOVED = 1e-4  # metres, or entries of a rotation matrix
_EYE, _LOOK_AT, _FOV = (
    (0.5, -0.3, 0.65),
    (0.0, 0.5, 0.15),
    0.8,
)  # off the middle, so that no handle hides another


class Viewer:
    """Only this machine can open its page, and only that page can send it anything."""

    def __init__(self, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        self._model, self._data, self._posed = model, data, mujoco.MjData(model)
        self._drawn: dict[int, Any] = {}
        self._looks: dict[int, list[float]] = {}
        self._server, self._thread = _private_server()
        self.scene, self.gui = self._server.scene, self._server.gui
        self.address = f"http://{_HOST}:{self._server.get_port()}"
        self.gui.configure_theme(control_layout="fixed", show_logo=False, show_share_button=False)
        self._status = self.gui.add_markdown("", order=1e6)  # last, so that no button moves as it changes
        self._server.on_client_connect(_aim)

    def draw(self) -> None:
        """Send the shapes. Call it after each reset, which may have changed their colours."""
        model = self._model
        for geom in np.flatnonzero(model.geom_group < _VISIBLE_GROUPS).tolist():
            *colour, opacity = _colour(model, geom).tolist()
            if self._looks.get(geom) == (look := [*colour, opacity, *model.geom_size[geom]]):
                continue
            self._looks[geom] = look
            if old := self._drawn.pop(geom, None):
                old.remove()
            if opacity and (mesh := _mesh(model, geom)):
                self._drawn[geom] = self.scene.add_mesh_simple(
                    f"/scene/{geom}",
                    *mesh,
                    color=tuple(round(255 * value) for value in colour),
                    opacity=opacity if opacity < 1 else None,
                    flat_shading=True,
                    side="double",
                )
        self._shown = np.full((model.ngeom, 12), np.inf)
        self.update()

    def update(self) -> None:
        """Send the poses of whatever has moved."""
        copy_pose(self._model, self._data, self._posed)
        poses, turn = np.hstack([self._posed.geom_xpos, self._posed.geom_xmat]), np.empty(4)
        with self._server.atomic():
            for geom in np.flatnonzero(np.abs(poses - self._shown).max(1) > _MOVED).tolist():
                self._shown[geom] = poses[geom]
                if drawn := self._drawn.get(geom):
                    mujoco.mju_mat2Quat(turn, poses[geom, 3:])
                    drawn.position, drawn.wxyz = poses[geom, :3], turn.copy()

    def say(self, *lines: str) -> None:
        """Show these lines as plain text. viser would run what looks like code in Markdown."""
        plain = ("".join(f"&#{ord(letter)};" for letter in line) for line in lines if line)
        if (content := "\n\n".join(plain)) != self._status.content:
            self._status.content = content

    def close(self) -> None:
        self._server.flush()
        with redirect_stdout(io.StringIO()):
            self._server.stop()
            self._thread.join(_CLOSES_WITHIN)


def refusal(request: Request) -> str | None:
    """Say why a request is not from the page itself. Any site can make a browser send one to this machine."""
    host = " ".join(request.headers.get_all("Host"))
    if host.partition(":")[0] not in (_HOST, "localhost"):
        return f"Open this page as {_HOST} or localhost."
    if request.headers.get_all("Origin") not in ([], [f"http://{host}"]):
        return "Only the viewer's own page may connect."
    if ".." in (path := urlsplit(request.path).path) or not path.startswith("/"):
        return "There is no such file."
    return None


def _private_server() -> tuple[viser.ViserServer, threading.Thread]:
    """viser has no setting for any of this, so its calls are wrapped while it starts."""
    serve, threads = websockets.serve, []

    def serve_privately(*arguments: Any, process_request: Callable[..., Any], **options: Any) -> Any:
        def answer(connection: websockets.ServerConnection, request: Request) -> Response | None:
            if reason := refusal(request):
                return connection.respond(HTTPStatus.FORBIDDEN, reason)
            if response := process_request(connection, request):
                response.headers["Content-Security-Policy"] = _POLICY
            return response

        threads.append(threading.current_thread())
        asyncio.get_running_loop().set_exception_handler(_report)
        quiet = logging.Logger("viewer", logging.CRITICAL)  # or each file served is a failed handshake
        return serve(*arguments, process_request=answer, logger=quiet, **options)

    class Unshared(viser.ViserServer):
        def request_share_url(self, verbose: bool = True) -> None:
            """Open no tunnel to viser's makers."""

    with (
        patch.object(websockets, "serve", serve_privately),
        # Its page comes built. After a slow install, it would download Node.js to build it again.
        patch("viser._client_autobuild.ensure_client_is_built"),
        redirect_stdout(io.StringIO()),
    ):
        server = Unshared(_HOST, _FIRST_PORT, label="robotstack", verbose=False)
    if not threads:
        server.stop()
        raise RobotstackError(
            "This version of viser cannot be closed to other web pages. Install that of constraints.txt."
        )
    return server, threads[0]


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Report errors, but not the tasks that viser abandons when a page closes."""
    if not isinstance(context.get("exception"), NoneType | StopAsyncIteration):
        loop.default_exception_handler(context)


def _aim(client: viser.ClientHandle) -> None:
    client.camera.position, client.camera.look_at, client.camera.fov = _EYE, _LOOK_AT, _FOV


def _colour(model: mujoco.MjModel, geom: int) -> np.ndarray:
    """Return its RGBA from 0 to 1. A texture counts as its mean colour."""
    colour, material = model.geom_rgba[geom].copy(), model.geom_matid[geom]
    if material >= 0:
        if np.array_equal(colour, (0.5, 0.5, 0.5, 1)):  # MuJoCo's default gives way to a material
            colour = model.mat_rgba[material].copy()
        if (texture := model.mat_texid[material].max()) >= 0:
            first, channels = model.tex_adr[texture], model.tex_nchannel[texture]
            count = model.tex_height[texture] * model.tex_width[texture] * channels
            colour[:3] *= model.tex_data[first : first + count].reshape(-1, channels).mean(0)[:3] / 255
    return colour.clip(0, 1)


def _mesh(model: mujoco.MjModel, geom: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Return a geom's vertices and faces in its own frame, or None for a kind that is not drawn."""
    kinds, size, make = mujoco.mjtGeom, model.geom_size[geom], trimesh.creation
    match kinds(model.geom_type[geom]):
        case kinds.mjGEOM_MESH:
            mesh = model.geom_dataid[geom]
            vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
            return vertices, model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]]
        case kinds.mjGEOM_BOX:
            solid = make.box(2 * size)
        case kinds.mjGEOM_SPHERE:
            solid = make.icosphere(2, size[0])
        case kinds.mjGEOM_ELLIPSOID:
            solid = make.icosphere(2).apply_scale(size)
        case kinds.mjGEOM_CYLINDER:
            solid = make.cylinder(size[0], 2 * size[1])
        case kinds.mjGEOM_CAPSULE:
            solid = make.capsule(2 * size[1], size[0], (16, 16))
        case _:
            return None
    return np.asarray(solid.vertices), np.asarray(solid.faces)
