import urllib.parse

import botocore.auth

import safeclient


def test_a_host_header_from_botocores_signer_is_not_sent_twice(scripted, monkeypatch):
    def sign_as_awscrt_does(signer, request):
        request.headers["host"] = urllib.parse.urlsplit(request.url).netloc
        add_auth(signer, request)
        signed.append(request.url)

    add_auth, signed = botocore.auth.SigV4Auth.add_auth, []
    monkeypatch.setattr(botocore.auth.SigV4Auth, "add_auth", sign_as_awscrt_does)
    assert list(safeclient.S3Fetcher().list("s3://bucket")) == []
    assert any("list-type" in url for url in signed)
    assert [len(each.headers.get_all("host")) for each in scripted.requests] == [1]
