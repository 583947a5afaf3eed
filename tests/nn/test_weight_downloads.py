"""Pretrained weights from a loopback server that stands in for the Hugging Face hub and for timm's URLs."""

import dataclasses
import http.server
import io
import threading

import huggingface_hub
import pytest
import timm
import torch

from uqbench import UqbenchError, WeightOptions
from uqbench.nn import Task, load_weights, timm_body, timm_config


class FakeHubHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.server.files.get(self.path, b"")
        self.send_response(200 if body else 401)
        if not body:
            self.send_header("X-Error-Code", "RepoNotFound" if "private" in self.path else "GatedRepo")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        server.files = {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        constants = huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("repository", "cause"), [("owner/model", "gated"), ("owner/private", "private")])
def test_denied_config_error_names_cause_and_login(server, repository, cause):
    with pytest.raises(UqbenchError, match=f"is {cause}.*hf auth login"):
        timm_config(f"hf-hub:{repository}")


def test_gated_weights_error_names_cause_and_login(server):
    with pytest.raises(UqbenchError, match=r"is gated.*hf auth login"):
        timm_body("test_resnet", WeightOptions(), Task(3, 2, 32))
    with pytest.raises(UqbenchError, match=r"is gated.*hf auth login"), load_weights("test_resnet", WeightOptions()):
        timm.create_model("test_resnet", pretrained=True)


def test_downloads_from_url_without_hub_id(server, monkeypatch):
    expected = timm.create_model("test_resnet").state_dict()
    buffer = io.BytesIO()
    torch.save(expected, buffer)
    server.files["/weights.pth"] = buffer.getvalue()
    config = dataclasses.replace(
        timm.get_pretrained_cfg("test_resnet"), hf_hub_id=None, url=f"{server.url}/weights.pth"
    )
    monkeypatch.setitem(timm.models._registry._model_pretrained_cfgs, "test_resnet", config)
    body, _, _ = timm_body("test_resnet", WeightOptions(), Task(3, 2, 32))
    assert torch.equal(body.backbone.conv1[0].weight, expected["conv1.0.weight"])
