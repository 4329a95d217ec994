name: newton
_target_: strategies.newton.Newton
penalty: 0.0
