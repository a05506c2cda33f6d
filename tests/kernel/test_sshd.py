from inline.kernel.sshd import ssh_ports


def test_the_ports_are_the_usual_one_and_those_in_the_settings(tmp_path):
    (tmp_path / "sshd_config.d").mkdir()
    (tmp_path / "sshd_config").write_text("#Port 23\n port=2222\nListenAddress 2001:db8::1:24\nPort 99999\n")
    (tmp_path / "sshd_config.d/own.conf").write_text(
        "ListenAddress [::1]:2200\nListenAddress 192.0.2.1:2201\n"
    )
    assert ssh_ports(tmp_path) == {22, 2200, 2201, 2222}
