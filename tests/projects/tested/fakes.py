from unittest import mock


def fake_model():
    mock.patch("app.model.ask", return_value="faked").start()
