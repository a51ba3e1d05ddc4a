"""The viewer's page, in Chromium."""

import base64
import contextlib
import io
import os
import re
import select
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import threading

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from manibench import cli
from manibench.data.trajectories.reader import TrajectoryFile

pytestmark = pytest.mark.slow

FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
FLAGS += " --disable-sync --enable-unsafe-swiftshader"
PATIENCE_MS = 120_000

# Without a GPU a frame takes seconds, so WebGL draws only the one that a test asks for.
HOLD_DRAWING = """
const names = "drawElements drawArrays drawElementsInstanced drawArraysInstanced clear blitFramebuffer";
for (const name of names.split(" ")) {
    const draw = WebGL2RenderingContext.prototype[name];
    WebGL2RenderingContext.prototype[name] = function (...given) { if (window.draws) draw.apply(this, given); };
}
"""
DRAW_ONCE = """() => new Promise(resolve => {
    window.draws = true;
    __viserMutable.requestRender();
    requestAnimationFrame(() => { window.draws = false; resolve(__viserMutable.canvas.toDataURL()); });
})"""
ON_SCREEN = """([name, offset]) => {
    const {nodeRefFromName, camera, canvas} = __viserMutable, node = nodeRefFromName[name];
    const point = node.localToWorld(node.position.clone().set(...offset)).project(camera);
    const box = canvas.getBoundingClientRect();
    return [box.left + box.width * (1 + point.x) / 2, box.top + box.height * (1 - point.y) / 2];
}"""
SENSOR_IMAGE = """image => {
    const canvas = document.createElement("canvas");
    [canvas.width, canvas.height] = [image.naturalWidth, image.naturalHeight];
    canvas.getContext("2d").drawImage(image, 0, 0);
    return canvas.toDataURL();
}"""
TURN_AND_LIFT = """
from manibench.envs.tasks import TASKS, register_task

@register_task("TurnAndLift-v0")
class TurnAndLift(TASKS["PushCube-v1"]):
    def evaluate(self, world):
        return {"success": (world.robot.qpos[:, 0] > 0.3) & (world.robot.tcp.p[:, 2] > 0.25)}
"""


@pytest.fixture(scope="module")
def browser():
    if (path := shutil.which("chromium")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("It needs Chromium.")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS.split())


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1100, "height": 600}) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.add_init_script(HOLD_DRAWING)
        yield context.new_page()


@contextlib.contextmanager
def viewing(*words):
    """The command's process, and the port that it printed."""
    command = [sys.executable, "-m", "manibench.cli", "view", *words, "--port=0", "--no_browser", "--num_threads=1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            printed = re.fullmatch(r"The viewer is at http://127\.0\.0\.1:(\d+)\n", process.stdout.readline())
            assert printed, process.stderr.read()
            yield process, int(printed[1])
        finally:
            process.kill()


@contextlib.contextmanager
def tunnel(port):
    """Another port that leads to this one, as `ssh -L` gives."""

    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as far, contextlib.suppress(ConnectionError):
                other = {far: self.request, self.request: far}
                while data := (source := select.select(other, [], [])[0][0]).recv(1 << 16):
                    other[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


def pixels(data_url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2]))).convert("RGB")).astype(int)


def enter(page, label, value):
    box = page.get_by_text(label, exact=True).locator("xpath=ancestor::*[.//input][1]").get_by_role("textbox")
    box.fill(str(value))
    box.press("Enter")


def click(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def expect_step(page, step):
    expect(page.get_by_text(re.compile(rf"^Step {step}\b"))).to_be_visible()


def test_the_scene_is_drawn_the_controls_act_and_closing_the_tab_ends_the_command(page, make_env):
    addresses, errors = [], []
    page.on("request", lambda request: addresses.append(request.url))
    page.on("websocket", lambda connection: addresses.append(connection.url))
    page.on("pageerror", lambda error: errors.append(error))
    with viewing("PushCube-v1", "--obs_mode=rgb") as (process, port), tunnel(port) as near:
        page.goto(f"http://127.0.0.1:{near}/?fixedDpr=0.5")
        click(page, "Pause")
        expect(page.get_by_role("button", name="Play")).to_be_visible()
        enter(page, "Seed", 777)
        expect_step(page, 0)
        expect(page.get_by_text("No success")).to_be_visible()
        seen = make_env(obs_mode="rgb").reset(seed=777)[0]["sensor_data"]["base_camera"]["rgb"][0].numpy()

        scene = pixels(page.evaluate(DRAW_ONCE))
        red, green, blue = np.moveaxis(scene, 2, 0)
        assert ((red > green + 30) & (green > blue + 20)).mean() > 0.2, "the table's wood"
        assert (blue > red + 60).sum() > 10, "the cube"
        shown = pixels(page.locator("img[src^='blob:']").first.evaluate(SENSOR_IMAGE))
        assert np.array_equal(shown[::3, ::3], seen)

        for step in (1, 2):
            click(page, "Single step")
            expect_step(page, step)
        enter(page, "Step", 30)
        expect(page.get_by_text("Success", exact=True)).to_be_visible()
        expect(page.locator(".u-legend")).to_contain_text("reach")
        assert page.evaluate("Object.values(__viserTestpoints.uplots)[0].chart.data[1].at(-1)") == 1
        enter(page, "Step", 5)
        expect_step(page, 5)
        click(page, "Next")
        expect(page.get_by_role("textbox", name="Seed")).to_have_value("778")
        page.reload()
        click(page, "Play")
        expect(page.get_by_role("textbox", name="Seed")).not_to_have_value("778")

        page.close()
        output, messages = process.communicate(timeout=PATIENCE_MS / 1000)
    assert process.returncode == 0, messages
    assert ": success" in output
    assert "Traceback" not in messages
    assert not errors
    assert {url.split("/")[2] for url in addresses if url.startswith(("http", "ws"))} == {f"127.0.0.1:{near}"}


def test_dragging_and_a_slider_make_a_demonstration_and_ctrl_c_ends_the_command(page, tmp_path, capsys):
    (tmp_path / "turn_and_lift.py").write_text(TURN_AND_LIFT)
    module, output = f"--import_module={tmp_path / 'turn_and_lift.py'}", tmp_path / "<b>mine.h5"
    with viewing("TurnAndLift-v0", "--drive", f"--output={output}", module) as (process, port):
        page.goto(f"http://127.0.0.1:{port}/?fixedDpr=0.25")
        expect(page.get_by_text(f"saved to {output}")).to_be_visible()
        page.wait_for_function("__viserMutable.nodeRefFromName['/handles/0']")
        page.mouse.move(*page.evaluate(ON_SCREEN, ["/handles/0", (0, 0, 0.13)]))  # The arrow that points down.
        page.mouse.down()
        page.mouse.move(*page.evaluate(ON_SCREEN, ["/handles/0", (0, 0, -0.07)]), steps=3)
        page.mouse.up()
        expect_step(page, r"[1-9]\d")
        enter(page, "panda_joint1", 0.5)
        expect(page.get_by_text("Saved demonstration 1")).to_be_visible()
        process.send_signal(signal.SIGINT)
        _, messages = process.communicate(timeout=PATIENCE_MS / 1000)
    assert (process.returncode, messages.splitlines()[1:]) == (0, [])
    with TrajectoryFile(output) as file:
        assert [episode["success"] for episode in file.episodes] == [True]
    cli.main(["replay", str(output), module])
    assert "1 repeat every recorded state exactly" in capsys.readouterr().out


@pytest.mark.long
def test_a_notebook_shows_what_render_sends_at_the_speed_that_is_chosen(page, make_env, monkeypatch):
    env = make_env(render_mode="human", num_envs=2, num_threads=1)
    viewer = env.open_viewer(port=0, num_envs=2)
    page.set_content(viewer._repr_html_())
    inner = page.frame_locator("iframe")
    expect_step(inner, "0, 0 of 2 envs succeed")
    inner.get_by_role("combobox", name="Speed").click()
    inner.get_by_role("option", name="0.25x").click()
    while viewer.controls._speed.value != "0.25x":
        page.wait_for_timeout(50)

    waits, get = [], viewer.controls._requests.get
    with monkeypatch.context() as patch:
        patch.setattr("manibench.envs.viewer.controls.time", type("Stopped", (), {"monotonic": lambda: 1e9}))
        patch.setattr(
            viewer.controls,
            "_requests",
            type("Noting", (), {"get": lambda timeout: waits.append(timeout) or get(False)}),
        )
        for _ in range(3):
            env.step(None)
            assert not env.render().closed
    assert waits == pytest.approx([0, 0, 4 / env.control_freq], abs=1e-6)
    expect_step(inner, 3)
