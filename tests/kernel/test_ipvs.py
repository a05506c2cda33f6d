from inline.kernel import ipvs
from inline.kernel.firewall import iptables

HEADING = """IP Virtual Server version 1.2.1 (size=4096)
Prot LocalAddress:Port Scheduler Flags
  -> RemoteAddress:Port Forward Weight ActiveConn InActConn
"""


def test_a_host_is_a_director_only_if_it_has_a_virtual_service(tmp_path, monkeypatch):
    monkeypatch.setattr(iptables, "PROC_NET", tmp_path)
    assert not ipvs.is_director()
    (tmp_path / "ip_vs").write_text(HEADING)
    assert not ipvs.is_director()
    (tmp_path / "ip_vs").write_text(
        HEADING + "UDP  C0000201:0035 rr\n  -> C6336435:0035      Masq    1 0 0\n"
    )
    assert ipvs.is_director()
