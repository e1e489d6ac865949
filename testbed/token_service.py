"""Google's token endpoint and an Azure managed identity, for the real libraries to ask."""

import base64
import json
import time

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from testbed.messages import Reply
from testbed.scripted import ScriptedS3


class TokenService(ScriptedS3):
    """Each token is new. It is a JWT with the claims that Azurite looks at."""

    def __init__(self):
        super().__init__()
        self.issued, self.lifetime = [], 3600

    def for_google(self, folder):
        key = rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        account = {"type": "service_account", "project_id": "project", "private_key": key.decode()}
        account |= {"client_email": "job@project.invalid", "token_uri": f"{self.endpoint}/token"}
        (path := folder / "service-account.json").write_text(json.dumps(account))
        return {"GOOGLE_APPLICATION_CREDENTIALS": str(path)}

    def for_azure(self):
        return {
            "AZURE_TOKEN_CREDENTIALS": "ManagedIdentityCredential",
            "IDENTITY_ENDPOINT": f"{self.endpoint}/token",
            "IDENTITY_HEADER": "dummy",
        }

    def reply_to(self, request):
        now, audience = int(time.time()), "https://storage.azure.com"
        claims = {
            "aud": audience,
            "iss": "https://sts.windows.net/tenant/",
            "jti": len(self.issued),
        }
        claims |= {"iat": now - 60, "nbf": now - 60, "exp": now + 3600}
        parts = [json.dumps(each).encode() for each in ({"alg": "HS256"}, claims, "dummy")]
        token = b".".join(base64.urlsafe_b64encode(each).rstrip(b"=") for each in parts).decode()
        self.issued.append(token)
        answer = {"access_token": token, "token_type": "Bearer", "resource": audience}
        answer |= {"expires_in": self.lifetime, "expires_on": now + self.lifetime}
        body = json.dumps(answer).encode()
        return Reply(200, {"Content-Length": len(body), "Content-Type": "application/json"}, body)
